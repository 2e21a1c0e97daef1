"""Declares every setting once. Flags, help, YAML keys, Python names and resume rules all come from `TrainConfig`."""

import reprlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hvdtrain.config import fields as kinds
from hvdtrain.config.fields import About, Amount, Count, PathText, Positive, Share, Whole, setting
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.redaction.output import redacting
from hvdtrain.redaction.text import redacted_value
from hvdtrain.system.address import register_secrets

Part = TypeVar("Part", bound=tuple[Any, ...])

_data, _model, _batch, _schedule, _optimizer, _hardware, _python = (
    partial(setting, group) for group in ("data", "model", "batch", "schedule", "optimizer", "hardware", "python")
)
_augmentation = partial(setting, "augmentation")
_loss = partial(setting, "loss", replaced_by=("loss", "step", "loop"))
_of_built_in = partial(_optimizer, replaced_by=("optimizer",))
_of_loaders = partial(_augmentation, replaced_by=("train_data", "transform"))
_preprocessing = partial(setting, "preprocessing", in_eval=True)
_location = partial(_data, None, resume="kept", per_host=True, is_input=True)
_output = partial(setting, "output", resume="kept")

# The settings in each of these tuples state one value in different ways, so a config may hold only one of them.
LR_SETTINGS = ("lr_per_256", "base_lr", "lr")
ALTERNATIVES = (LR_SETTINGS, ("warmup_start_lr", "warmup_start_factor"))
# Each key adjusts the settings that are listed with it. A user who gives one of those means it literally, so the key's
# value from an earlier level, such as a recipe, is dropped.
OVERRULED_BY = {
    "milestones_of": ("milestones",),
    "fit_schedule": ("warmup_epochs", "warmup_prefix", "sched_on_updates"),
    "lr_searched": LR_SETTINGS,
}


class TrainConfig(BaseModel):
    """All the settings of a run. Each field is also a flag, with dashes for underscores. None means automatic."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    # fmt: off
    recipe: str | None = _model(None, "published settings, such as goyal, rsb-a2, deit-small or finetune", "NAME",
        common=True, replaced_by=("loop",))

    data: PathText | None = _location("a folder, a manifest, an address or a name such as cifar10 (a demo)", "PATH",
        in_eval=True, common=True)
    train_dir: PathText | None = _location("the training images", "DIR", in_eval=True, common=True)
    val_dir: PathText | None = _location("the validation images", "DIR", in_eval=True, common=True)
    test_dir: PathText | None = _location("images on which the best model is scored at the end", "DIR")
    train_labels: PathText | None = _location("a name and a label a line, for a flat folder", "FILE", in_eval=True)
    val_labels: PathText | None = _location("the same for validation", "FILE", in_eval=True)
    classes: PathText | None = _location("class names in index order, as text or JSON", "FILE", in_eval=True)
    class_folders: Literal["auto", "top", "inner"] = _data("auto", "which folders are the classes, if that is unclear",
        resume="kept", in_eval=True)
    label_column: kinds.Titles | None = _data(None, "the column of labels, by title or number; or their key in JSON. "
        "--regression takes several, as A,B", "NAME", resume="kept", in_eval=True)
    label_pattern: kinds.Pattern | None = _data(None, "a regular expression whose first group finds the label in an "
        "image's name", "REGEX", resume="kept", in_eval=True)
    group_column: str | None = _data(None, "a column whose equal values stay in one split, or none (one called "
        "patient_id or the like)", "NAME", resume="kept", in_eval=True)
    exclude: kinds.Globs = _data((), "files and folders to leave out, such as '*.png' or masks; or none", "GLOB",
        resume="kept", in_eval=True)
    val_split: kinds.Selection | None = _data(None, "the label file's rows to validate on, such as fold=0; or none",
        "COLUMN=VALUE", resume="kept", in_eval=True)
    multi_label: bool = _data(False, "an image has any number of labels", in_eval=True, replaced_by=("loop",))
    regression: bool = _data(False, "learn numbers, not classes", in_eval=True, replaced_by=("loop",))
    num_classes: kinds.Classes | None = _data(None, "the size of the model's head (the data's classes)", in_eval=True,
        old_flags=("--num-class",))
    hold_out: Share = _data(0.1, "each class's share to validate on, if there is no split", "X", in_eval=True)
    folds: kinds.Folds | None = _data(None, "cross-validate: train so many times, and score each image once", "K",
        replaced_by=("loop",))
    fold: Whole | None = _data(None, "with --folds, train only this one, counted from 0", replaced_by=("loop",))
    near_duplicates: bool | None = _data(None, "look for altered copies, to keep them on one side of a split (yes, in "
        "small data sets)", resume="kept", in_eval=True)
    exif_rotate: bool = _data(True, "turn photos upright, as their EXIF tag says (yes, but not in the ImageNet "
        "recipes)", in_eval=True)
    small_images: bool | None = _data(None, "treat image files as IDX files are: at their own size, shifted and not "
        "cropped or flipped (if they have up to 64 px, and --min-crop-area is not given)")
    max_unreadable: Share = _data(0.01, "the share of training images that may be skipped", "X", resume="kept")
    skip_unreadable: bool = _data(False, "skip unreadable validation images too", resume="kept", in_eval=True)
    shuffle: Literal["global", "shards"] | None = _data(None, "all images, or within a few shards "
        "(shards for Parquet and remote shards)", replaced_by=("train_data",))
    sampling: Literal["uniform", "balanced"] = _data("uniform", "each image once an epoch, or each class equally often")
    cache_size: kinds.Bytes | None = _data(None, "of downloaded data on each host, such as 200GB (half the free disk)",
        "SIZE", resume="free", per_host=True, in_eval=True)
    loader_workers: kinds.Loaders | None = _data(None, "loading processes for each worker (from the free cores)",
        resume="free", per_host=True, in_eval=True, common=True, old_flags=("--num-loader-threads",))

    image_size: kinds.Size | None = _preprocessing(None, "the model's input: a side, or height x width as in 128x512 "
        "(224, or that of small images)", "PX", common=True)
    resize_mode: Literal["crop", "pad", "squash"] | None = _preprocessing(None, "crop the images, or keep them whole "
        "in training and validation (crop, but squash if most are very oblong)")
    resize_size: kinds.Side | None = _preprocessing(None, "the short side before validation's crop "
        "(image size / 0.875)", "PX")
    squash: bool = _preprocessing(False, "validation resizes both sides to --resize-size, not only the short one")
    interpolation: Literal["bilinear", "bicubic"] = _preprocessing("bilinear", "how images are resized")
    channels: kinds.ChannelCount | None = _preprocessing(None, "1 for grey, 3 for RGB, or the images' number of bands "
        "(3, or all bands where RGB would lose some)")
    bands: kinds.Bands = _preprocessing((), "the bands or pages to use, in this order, counted from 1")
    stored_bands: kinds.StoredBands | None = _preprocessing(None, "the number and type of the bands that each image "
        "must store, such as 13xuint16 (from a sample)", "NxTYPE")
    mean: kinds.Means = _preprocessing((0.485, 0.456, 0.406), "subtracted from each channel; for other channels than "
        "RGB, from a sample", "X")
    std: kinds.Deviations = _preprocessing((0.229, 0.224, 0.225), "each channel is then divided by this", "X")
    pixel_range: kinds.PixelRange | None = _preprocessing(None, "black and white in images of more than 8 bits, such "
        "as 0 4095 (from a sample)", "X", on_change="images of more than 8 bits will look different")

    min_crop_area: Share = _augmentation(0.08, "the least share of an image in a random crop; images that are kept "
        "whole are cropped only if this is given", "X")
    train_size: kinds.Side | None = _of_loaders(None, "the short side of a training crop (image size)", "PX")
    start_size: kinds.Side | None = _of_loaders(None, "progressive resizing: the side of the first epochs' crops", "PX")
    grow_between: kinds.Stretch = _augmentation((0.7, 0.8), "when crops grow from --start-size, as shares of the run",
        "X")
    train_interpolation: Literal["bilinear", "bicubic", "random"] | None = _of_loaders(None,
        "how training crops are resized (the same as validation's)")
    shrink_turned_jpegs: bool = _augmentation(True, "decode large JPEG photos at a reduced size even if they must be "
        "rotated, which is faster (yes, but not in runs of 0.2.0)")
    hflip: Share | None = _of_loaders(None, "the chance of a flip from left to right (0.5, but 0 for small images)",
        "X")
    alternate_flips: bool = _of_loaders(False, "flip each image in every other epoch, and not at random")
    shift: kinds.Shift | None = _of_loaders(None, "how far small images are moved (a 28th of their side, but an 8th "
        "for --data cifar10 and cifar100)", "PX")
    vflip: Share = _of_loaders(0.0, "the chance of a flip upside down", "X")
    color_jitter: Amount = _of_loaders(0.0, "how far brightness, contrast and saturation change", "X")
    auto_augment: kinds.Policy = _of_loaders("none", "torchvision's trivial, rand, imagenet or augmix; or timm's, "
        "such as rand-m9-mstd0.5-inc1", "POLICY")
    rand_magnitude: Annotated[Whole, Field(le=30)] = _augmentation(9, "the strength of --auto-augment rand, up to 30")
    random_erase: Share = _of_loaders(0.0, "the chance of erasing a rectangle", "X")
    erase_mode: Literal["mean", "pixel"] = _of_loaders("mean", "erase to the mean colour, or to random pixels")
    erase_count: Annotated[Count, Field(le=100)] = _of_loaders(1, "the most rectangles of random pixels in an image")
    mixup_alpha: Amount = _augmentation(0.0, "mixup's alpha", "X")
    cutmix_alpha: Amount = _augmentation(0.0, "CutMix's alpha", "X")
    mixup_prob: Share = _augmentation(1.0, "the chance that a micro-batch is mixed", "X")
    mixup_switch_prob: Share = _augmentation(0.5, "with both alphas, the chance of CutMix", "X")
    repeats: kinds.Repeats = _augmentation(1, "augmented copies of each image in a step")

    loss: Literal["ce", "bce", "mse", "l1", "huber"] = _loss("ce", "cross-entropy, or binary cross-entropy for each "
        "class; with --regression mse, which is the default there, l1 or huber")
    label_smoothing: Share = _loss(0.0, "label smoothing in the training loss", "X", replaced_by=("loss", "step"))
    class_weights: PathText | None = _loss(None, "balanced, or a file with a class and its weight on each line",
        "balanced|FILE", resume="kept", per_host=True, is_input=True)
    bce_target_thresh: kinds.Chance | None = _loss(None, "mixed targets above this become 1, and the rest 0", "X")
    bce_sum: bool = _loss(False, "sum the binary loss over the classes, in place of its mean")
    teacher: str | None = _loss(None, "distil from this frozen model, named as for --arch", "NAME",
        replaced_by=("step", "loop"))
    teacher_weights: PathText | None = _loss(None, "the teacher's weights (the published ones)", "FILE", resume="kept",
        per_host=True, is_input=True, replaced_by=("step", "loop"))
    distillation: Literal["hard", "soft"] = _loss("hard", "learn the teacher's answers, or its probabilities",
        replaced_by=("step", "loop"))
    distillation_alpha: Share = _loss(0.5, "the teacher's share of the loss", "X", replaced_by=("step", "loop"))
    distillation_tau: Positive = _loss(1.0, "the temperature of soft distillation", "X", replaced_by=("step", "loop"))

    arch: str = _model("resnet50", "a torchvision name, small_cnn, timm:NAME, hf:ORG/NAME or module:factory", "NAME",
        in_eval=True, common=True)
    model_kwargs: kinds.Keywords = _model((), "arguments for the model's constructor", "NAME=VALUE", in_eval=True,
        replaced_by=("model",))
    drop_path: kinds.Chance | None = _model(None, "stochastic depth: the chance of skipping the last block "
        "(the model's own)", "X", replaced_by=("model",))
    blur_pool: bool = _model(False, "blur before each strided convolution (as the weights were trained)",
        replaced_by=("model",))
    pretrained: bool = _model(False, "download the model's weights", in_eval=True, common=True, replaced_by=("model",))
    weights: PathText | None = _model(None, "weights to start from or to score, or a run's folder", "FILE",
        resume="kept", per_host=True, is_input=True, in_eval=True, common=True, replaced_by=("loop",))
    ema: bool | Literal["if-saved"] | None = _model(None, "take the averaged weights of --weights (if they scored "
        "better)", resume="free", in_eval=True)
    new_head: bool = _model(False, "start the classifier afresh, even if the weights have one")
    freeze_backbone: bool = _model(False, "train the classifier alone")
    zero_init_residual: bool = _model(False, "start each residual block's last scale at zero")
    whiten: bool = _model(False, "fix the first convolution so that it whitens the training images' patches",
        replaced_by=("model", "train_data", "loop"))
    head_init_std: Amount | None = _model(None, "the standard deviation of the classifier's initial weights", "X")

    batch_size: Count = _batch(32, "images in a micro-batch", in_eval=True, common=True, aliases=("--bs", "-b"),
        on_change="the global batch stays, but BatchNorm and dropout see other micro-batches")
    global_batch_size: Count | None = _batch(None, "images in a step (batch size x workers x batches per allreduce)",
        common=True)
    batches_per_allreduce: Count = _batch(1, "micro-batches that a worker accumulates", resume="kept")
    val_batch_size: Count | None = _batch(None, "images in a validation batch (batch size)", resume="kept",
        in_eval=True)
    adaptive_batch: Count | None = _batch(None, "let the global batch grow up to this, as the gradient's noise allows",
        "MAX")
    min_batch_size: Count | None = _batch(None, "the smallest micro-batch that --adaptive-batch may choose (16)",
        resume="kept")
    max_batch_size: Count | None = _batch(None, "the largest micro-batch that --adaptive-batch may choose (what fits)",
        resume="kept")
    drop_last: bool = _batch(False, "leave out each epoch's short last step")

    epochs: Count = _schedule(90, "passes over the training set", common=True,
        on_change="the run ends elsewhere, and a decay that follows its length is stretched to fit from here on")
    max_steps: Count | None = _schedule(None, "validate, save and stop after this many updates", resume="free",
        common=True)
    lr_per_256: Amount | None = _schedule(None, "peak learning rate = this x global batch / 256 (0.1 for sgd)", "X")
    base_lr: Amount | None = _schedule(None, "peak learning rate = this x global batch / batch size", "X")
    lr: kinds.Rate | None = _schedule(None, "the peak learning rate itself, or auto to try some", "X", common=True,
        old_flags=("--learning-rate",))
    lr_searched: bool | None = _python(None, "a run's record that --lr auto has chosen its --lr", resume="kept")
    lr_scaling: Literal["linear", "sqrt"] = _schedule("linear", "sqrt scales --lr-per-256 and --base-lr by the square "
        "root of the batch ratio")
    warmup_epochs: Amount | None = _schedule(None, "length of the linear warmup (5, or a tenth of a short run)", "X",
        old_flags=("--num-warmup-epochs", "-we"))
    warmup_start_lr: Amount | None = _schedule(None, "the first learning rate (peak x batch size / global batch)", "X")
    warmup_start_factor: Share | None = _schedule(None, "the first learning rate, as a share of the peak", "X")
    schedule: Literal["step", "cosine", "linear", "poly", "constant"] = _schedule("step", "how the rate decays",
        common=True, replaced_by=("scheduler",))
    poly_power: Positive = _schedule(2.0, "`poly` is a linear decay to this power", "X", replaced_by=("scheduler",))
    milestones: kinds.Amounts = _schedule((30, 60, 80), "epochs at which `step` lowers the learning rate",
        "EPOCH", replaced_by=("scheduler",))
    milestones_of: Count | None = _schedule(None, "the length of run that the milestones are meant for; in another "
        "they move in proportion (90, unless --milestones is given)", "EPOCHS")
    decay_rate: kinds.Factor = _schedule(0.1, "each milestone multiplies the learning rate by this", "X",
        replaced_by=("scheduler",))
    min_lr: Amount = _schedule(0.0, "the learning rate at which the decay ends", "X", replaced_by=("scheduler",))
    warmup_prefix: bool = _schedule(True, "a smooth decay begins after the warmup, not at epoch 0 (yes)",
        replaced_by=("scheduler",))
    sched_on_updates: bool = _schedule(True, "the learning rate changes every step, not every epoch (yes)")
    fit_schedule: bool | None = _schedule(None, "shorten the warmup and finish the decay where a run is too short for "
        "them (yes, unless --warmup-epochs, --warmup-prefix or --sched-on-updates is given)")
    scheduler_interval: Literal["epoch", "step"] = _python("epoch", "how often scheduler= steps")
    streams: Literal["auto", "shared", "own"] = _python("auto", "whether workers see one IterableDataset",
        resume="kept")
    validate_every: Count = _schedule(1, "epochs between validations", "EPOCHS", resume="kept")
    flip_tta: bool = _schedule(False, "answer with the mean for an image and its mirror image",
        in_eval=True, replaced_by=("step", "loop"))
    patience: Count | None = _schedule(None, "stop after so many epochs without a better score", "EPOCHS",
        resume="kept", replaced_by=("loop",))
    best_metric: str | None = _schedule(None, "picks best.pt: acc1, acc5, balanced_acc, macro_f1, loss or your own; "
        "with --multi-label mAP, micro_f1, macro_f1 or loss; with --regression r2, mae, rmse or loss "
        "(acc1, mAP or r2)", "NAME")
    best_mode: Literal["max", "min"] | None = _schedule(None, "whether a higher or a lower --best-metric is better "
        "(min for loss, mae and rmse, else max)")
    seed: Whole = _schedule(0, "decides weights, order, augmentation and dropout",
        old_flags=("--seed-num", "-seed"))

    optimizer: kinds.OptimizerName = _of_built_in("sgd", "sgd, adamw, lars, lamb, muon or timm:NAME", "NAME",
        common=True)
    momentum: Share = _optimizer(0.9, "momentum, or Adam's first beta", "X")
    nesterov: bool = _of_built_in(False, "Nesterov's momentum, for sgd and lars")
    opt_betas: kinds.Betas | None = _of_built_in(None, "the betas of Adam and its like (the optimizer's own)", "X")
    opt_eps: Positive | None = _of_built_in(None, "the epsilon of Adam and its like (the optimizer's own)", "X")
    opt_kwargs: kinds.Keywords = _of_built_in((), "more arguments for the optimizer", "NAME=VALUE")
    layer_decay: kinds.Factor | None = _of_built_in(None, "a layer's learning rate is this times the next one's", "X")
    layer_decay_groups: Literal["blocks", "convnext"] = _of_built_in("blocks", "the layers of --layer-decay: each "
        "block, or the 12 groups of ConvNeXt's script")
    head_lr_factor: Positive | None = _of_built_in(None, "the classifier's learning rate is this times the peak", "X")
    weight_decay: Amount = _optimizer(1e-4, "the weight decay", "X", old_flags=("--wd",))
    weight_decay_on: Literal["all", "matrices"] = _of_built_in("all", "matrices spares norms, biases, other vectors "
        "and what the model's no_weight_decay() names, as timm does")
    norm_weight_decay: Amount | None = _of_built_in(None, "the weight decay of normalisation layers (--weight-decay)",
        "X")
    bias_weight_decay: Amount | None = _of_built_in(None, "the weight decay of other layers' biases (--weight-decay)",
        "X")
    transformer_embedding_decay: Amount | None = _of_built_in(None, "the weight decay of torchvision's class tokens "
        "and position tables (--weight-decay)", "X")
    clip_grad_norm: Positive | None = _optimizer(None, "the largest norm of a step's gradient", "X",
        replaced_by=("loop",))
    ema_decay: Share = _optimizer(0.0, "keep an EMA of the weights, with this decay a step", "X", replaced_by=("loop",))
    ema_nominal_decay: Share | None = _optimizer(None, "keep an EMA as torchvision's reference does: a step's decay is "
        "about 1 - (1 - this) x global batch / epochs", "X", replaced_by=("loop",))
    ema_every: Count = _optimizer(1, "steps between updates of the EMA", "STEPS")

    device: Literal["auto", "cpu", "cuda"] = _hardware("auto", "where to compute", resume="free", in_eval=True)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _hardware("auto",
        "auto is mixed for training on a GPU, else fp32", in_eval=True,
        on_change="results will differ by rounding")
    channels_last: bool | None = _hardware(None, "NHWC memory format (where it pays)", resume="kept", in_eval=True)
    deterministic: bool = _hardware(False, "bit-reproducible at a fixed worker count; slower", resume="free")
    exact: bool = _hardware(False, "the same model, to the bit, on any number of workers", common=True,
        on_change="only the steps that were taken with it are exact")
    threads: kinds.Threads | None = _hardware(None, "compute threads for each worker (from its cores; 1 with --exact)",
        resume="kept", in_eval=True)
    tf32: bool | None = _hardware(None, "TensorFloat-32 (in training, unless --precision fp32)", resume="kept",
        in_eval=True)
    compile: bool = _hardware(False, "torch.compile the model and the loss", resume="kept", common=True,
        replaced_by=("loop",))
    gpu_decode: bool = _hardware(False, "decode training JPEGs on the device", resume="kept",
        replaced_by=("train_data", "transform"))
    grad_checkpointing: bool = _hardware(False, "save memory by computing each block's activations again",
        resume="kept", replaced_by=("loop",))
    fp16_allreduce: bool = _hardware(False, "send gradients as fp16", resume="kept")
    gradient_predivide_factor: Positive = _hardware(1.0, "divide gradients by this for their sum, against overflow",
        "X", resume="kept")
    use_adasum: bool = _hardware(False, "combine gradients with Adasum instead of a sum")
    sync_bn: bool = _hardware(False, "BatchNorm over all workers' micro-batches", replaced_by=("loop",))

    output: PathText | None = _output(None, "the run's folder; naming it again resumes (runs/<arch>-<time>)", "DIR",
        resume="free", per_host=True, in_eval=True, common=True)
    log_every: Count = _output(50, "steps between progress records", "STEPS",
        old_flags=("--print-freq", "-p"))
    checkpoint_every: Count | None = _output(None, "steps between checkpoints, beside each epoch's", "STEPS")
    checkpoint_minutes: Amount = _output(10, "most time between checkpoints; 0 for no limit", "X")
    checkpoint_format: kinds.EpochPath | None = _output(None, "also keep each epoch, such as in epoch-{epoch}.pt",
        "PATH", per_host=True)
    stall_timeout: Amount | None = _output(None, "end the job when nothing has advanced for so long; 0 for never "
        "(1800, but not for time in your own code)", "SECONDS", resume="free", in_eval=True)
    tensorboard: bool = _output(True, "write TensorBoard's files")
    log_dir: kinds.DiskPath | None = _output(None, "TensorBoard's folder (tensorboard/ in the run's)", "DIR",
        per_host=True)
    wandb: str | None = _output(None, "log to this Weights & Biases project", "PROJECT")
    mlflow: kinds.Experiment | None = _output(None, "log to this MLflow experiment (hvdtrain)", "NAME",
        if_bare="hvdtrain")
    profile: bool = _output(False, "write a PyTorch trace of five steps", resume="free")
    # fmt: on

    def __init__(self, **settings: Any) -> None:
        register_secrets(settings.values())
        try:
            super().__init__(**settings)
        except ValidationError as error:
            with redacting():  # the traceback quotes the caller's line
                raise InputError(_explain(error)) from None
        for names in ALTERNATIVES:
            flags = [flag(name) for name in names if getattr(self, name) is not None]
            if len(flags) > 1:
                raise InputError(f"{' and '.join(flags)} set the same learning rate. Give only one of them.")

    def replace(self, **changes: Any) -> "TrainConfig":
        """Returns a copy of the config with these settings changed. A value of None restores a setting's default."""
        return layered([{name: value for name, value in given(self).items() if name not in changes}, changes])


def part(config: TrainConfig, kind: type[Part]) -> Part:
    """Builds a NamedTuple from the settings that its fields are named after, for code that must not see the whole
    config.
    """
    return kind(*(getattr(config, name) for name in kind._fields))  # type: ignore[attr-defined]


def without_effect(config: TrainConfig, replacement: str) -> list[str]:
    """Returns the flags that were set but have no effect beside one of Trainer's arguments, or in a Loop for "loop"."""
    names = (name for name in TrainConfig.model_fields if replacement in about(name).replaced_by)
    return [flag(name) for name in names if not is_default(config, name)]


def about(name: str) -> About:
    return next(item for item in TrainConfig.model_fields[name].metadata if isinstance(item, About))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_default(config: TrainConfig, name: str) -> bool:
    return getattr(config, name) == TrainConfig.model_fields[name].default


def given(config: TrainConfig) -> dict[str, Any]:
    """Returns the settings that were set explicitly, without those that only have their defaults."""
    return config.model_dump(exclude_unset=True, exclude_none=True)


def layered(levels: Iterable[Mapping[str, Any]]) -> TrainConfig:
    """Merges dicts of settings into a config, where later ones win. Setting a learning rate drops its other forms."""
    merged: dict[str, Any] = {}
    for level in levels:
        chosen = {name: value for name, value in level.items() if value is not None}
        for names in ALTERNATIVES:
            if chosen.keys() & names:
                merged = {name: value for name, value in merged.items() if name not in names}
        for name, others in OVERRULED_BY.items():
            if chosen.keys() & others:
                merged.pop(name, None)
        merged |= chosen
    return TrainConfig(**merged)


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        return f"There is no setting called {name}.{did_you_mean(name, TrainConfig.model_fields)}"
    # Masked before it is shortened, since half of a secret could not be recognised.
    given = redacted_value(first["input"])
    reason = first["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable")[0]
    return f"{flag(name)} is {reprlib.repr(given)}, but {reason[0].lower()}{reason[1:]}."
