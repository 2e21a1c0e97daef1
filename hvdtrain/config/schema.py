"""Every setting, once. Flags, YAML keys and Python names all come from `TrainConfig`."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hvdtrain.config.fields import (
    About,
    Amount,
    Amounts,
    Channels,
    Count,
    Deviations,
    EpochPath,
    PathText,
    Positive,
    Share,
    Stretch,
    Whole,
)
from hvdtrain.errors import InputError, did_you_mean


def _preprocessing(text: str, metavar: str = "X") -> About:
    return About("preprocessing", text, metavar, training_only=False)


def _location(text: str, metavar: str) -> About:
    return About("data", text, metavar, "kept", per_host=True, training_only=False)


# Each of these says one thing in several ways, so a level of settings may hold only one of them.
RATES = ("lr_per_256", "base_lr", "lr")
ALTERNATIVES = (RATES, ("warmup_start_lr", "warmup_start_factor"))


class TrainConfig(BaseModel):
    """A run's settings. A field is its flag with underscores; None means "work it out"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    recipe: Annotated[
        str | None, About("model", "goyal, torchvision-v1, torchvision-v2, mobilevit, fast or finetune", "NAME")
    ] = None

    data: Annotated[PathText | None, _location("a folder, or a name such as cifar10; without it, a demo", "PATH")] = (
        None
    )
    train_dir: Annotated[PathText | None, _location("the training images", "DIR")] = None
    val_dir: Annotated[PathText | None, _location("the validation images", "DIR")] = None
    test_dir: Annotated[
        PathText | None,
        About("data", "images on which the best model is scored at the end", "DIR", "kept", per_host=True),
    ] = None
    train_labels: Annotated[PathText | None, _location("a name and a label a line, for a flat folder", "FILE")] = None
    val_labels: Annotated[PathText | None, _location("the same for validation", "FILE")] = None
    classes: Annotated[PathText | None, _location("class names, one a line, in index order", "FILE")] = None
    num_classes: Annotated[
        Count | None, About("data", "the size of the model's head (the data's classes)", training_only=False)
    ] = None
    hold_out: Annotated[
        Share, About("data", "each class's share to validate on, if there is no split", "X", training_only=False)
    ] = 0.1
    exif_rotate: Annotated[bool, About("data", "turn photos as their EXIF tag says", training_only=False)] = False
    max_unreadable: Annotated[Share, About("data", "the share of training images that may be skipped", "X", "kept")] = (
        0.01
    )
    skip_unreadable: Annotated[
        bool, About("data", "skip unreadable validation images too", resume="kept", training_only=False)
    ] = False
    loader_workers: Annotated[
        Whole | None,
        About(
            "data",
            "loading processes for each worker (from the free cores)",
            resume="free",
            per_host=True,
            training_only=False,
        ),
    ] = None

    image_size: Annotated[Count | None, _preprocessing("the side of the model's input (224)", "PX")] = None
    resize_size: Annotated[
        Count | None, _preprocessing("the short side before validation's crop (image size / 0.875)", "PX")
    ] = None
    squash: Annotated[bool, _preprocessing("validation resizes both sides to that")] = False
    interpolation: Annotated[Literal["bilinear", "bicubic"], _preprocessing("for resizing")] = "bilinear"
    mean: Annotated[Channels, _preprocessing("subtracted from each channel")] = (0.485, 0.456, 0.406)
    std: Annotated[Deviations, _preprocessing("divides each channel")] = (0.229, 0.224, 0.225)

    min_crop_area: Annotated[Share, About("augmentation", "the least share of an image in a random crop", "X")] = 0.08
    train_size: Annotated[Count | None, About("augmentation", "the side of a training crop (image size)", "PX")] = None
    start_size: Annotated[Count | None, About("augmentation", "the side that crops grow from", "PX")] = None
    grow_between: Annotated[Stretch, About("augmentation", "when they grow, as shares of the run", "X")] = (0.7, 0.8)
    auto_augment: Annotated[
        Literal["none", "trivial", "rand"], About("augmentation", "TrivialAugmentWide or RandAugment")
    ] = "none"
    rand_magnitude: Annotated[Whole, Field(le=30), About("augmentation", "RandAugment's strength, up to 30")] = 9
    random_erase: Annotated[Share, About("augmentation", "the chance of erasing a rectangle", "X")] = 0.0
    mixup_alpha: Annotated[Amount, About("augmentation", "mixup's alpha", "X")] = 0.0
    cutmix_alpha: Annotated[Amount, About("augmentation", "CutMix's alpha; with both, each takes half", "X")] = 0.0
    repeats: Annotated[Count, About("augmentation", "augmented copies of each image in a step")] = 1
    label_smoothing: Annotated[Share, About("augmentation", "in the training loss", "X")] = 0.0

    arch: Annotated[
        str, About("model", "a torchvision name, small_cnn, timm:NAME or module:factory", "NAME", training_only=False)
    ] = "resnet50"
    pretrained: Annotated[bool, About("model", "download the model's weights", training_only=False)] = False
    weights: Annotated[
        PathText | None,
        About("model", "weights to start from or to score", "FILE", "kept", per_host=True, training_only=False),
    ] = None
    ema: Annotated[
        bool | None,
        About(
            "model",
            "take the averaged weights of --weights (if they scored better)",
            resume="free",
            training_only=False,
        ),
    ] = None
    new_head: Annotated[bool, About("model", "start the classifier afresh, even if the weights have one")] = False
    freeze_backbone: Annotated[bool, About("model", "train the classifier alone")] = False
    zero_init_residual: Annotated[bool, About("model", "start each residual block's last scale at zero")] = False
    head_init_std: Annotated[Amount | None, About("model", "the deviation of the classifier's first weights", "X")] = (
        None
    )

    batch_size: Annotated[
        Count,
        About("batch", "images in a micro-batch", resume="notice", aliases=("--bs", "-b"), training_only=False),
    ] = 32
    global_batch_size: Annotated[
        Count | None, About("batch", "images in a step (batch size x workers x batches per allreduce)")
    ] = None
    batches_per_allreduce: Annotated[
        Count, About("batch", "micro-batches that a worker accumulates", resume="kept")
    ] = 1
    val_batch_size: Annotated[
        Count | None,
        About("batch", "images in a validation batch (batch size)", resume="kept", training_only=False),
    ] = None
    adaptive_batch: Annotated[
        Count | None, About("batch", "let the global batch grow up to this, as the gradient's noise allows", "MAX")
    ] = None
    min_batch_size: Annotated[
        Count | None, About("batch", "the smallest micro-batch that it may choose (16)", resume="kept")
    ] = None
    max_batch_size: Annotated[
        Count | None, About("batch", "the largest; beyond it, workers accumulate (what fits)", resume="kept")
    ] = None
    drop_last: Annotated[bool, About("batch", "leave out each epoch's short last step")] = False

    epochs: Annotated[Count, About("schedule", "passes over the training set", resume="notice")] = 90
    max_steps: Annotated[
        Count | None, About("schedule", "validate, save and stop after this many updates", resume="free")
    ] = None
    lr_per_256: Annotated[Amount | None, About("schedule", "peak = this x global batch / 256 (0.1 for sgd)", "X")] = (
        None
    )
    base_lr: Annotated[Amount | None, About("schedule", "peak = this x global batch / batch size", "X")] = None
    lr: Annotated[Amount | None, About("schedule", "the peak learning rate itself", "X")] = None
    warmup_epochs: Annotated[
        Amount | None, About("schedule", "length of the linear warmup (5, or a tenth of a short run)", "X")
    ] = None
    warmup_start_lr: Annotated[
        Amount | None, About("schedule", "the first step's rate (peak x batch size / global batch)", "X")
    ] = None
    warmup_start_factor: Annotated[Share | None, About("schedule", "the same, as a share of the peak", "X")] = None
    schedule: Annotated[Literal["step", "cosine", "linear", "constant"], About("schedule", "the decay")] = "step"
    milestones: Annotated[Amounts, About("schedule", "epochs at which `step` divides the rate by 10", "EPOCH")] = (
        30,
        60,
        80,
    )
    scheduler_interval: Annotated[Literal["epoch", "step"], About("python", "how often scheduler= steps")] = "epoch"
    streams: Annotated[
        Literal["auto", "shared", "own"], About("python", "whether workers see one IterableDataset", resume="kept")
    ] = "auto"
    validate_every: Annotated[Count, About("schedule", "epochs between validations", "EPOCHS", "kept")] = 1
    patience: Annotated[
        Count | None, About("schedule", "stop after so many epochs without a better score", "EPOCHS", "kept")
    ] = None
    best_metric: Annotated[
        str | None, About("schedule", "picks best.pt: acc1, acc5, loss or your own (acc1)", "NAME")
    ] = None
    best_mode: Annotated[
        Literal["max", "min"] | None, About("schedule", "which way is better (min for loss, else max)")
    ] = None
    seed: Annotated[Whole, About("schedule", "decides weights, order, augmentation and dropout")] = 0

    optimizer: Annotated[Literal["sgd", "adamw", "lars", "lamb"], About("optimizer", "lars and lamb need timm")] = "sgd"
    momentum: Annotated[Share, About("optimizer", "momentum, or Adam's first beta", "X")] = 0.9
    nesterov: Annotated[bool, About("optimizer", "Nesterov's momentum, for sgd and lars")] = False
    weight_decay: Annotated[Amount, About("optimizer", "the weight decay", "X")] = 1e-4
    norm_weight_decay: Annotated[Amount | None, About("optimizer", "for normalisation layers (the same)", "X")] = None
    bias_weight_decay: Annotated[Amount | None, About("optimizer", "for other layers' biases (the same)", "X")] = None
    clip_grad_norm: Annotated[Positive | None, About("optimizer", "the largest norm of a step's gradient", "X")] = None
    ema_decay: Annotated[Share, About("optimizer", "keep an average of the weights, with this decay a step", "X")] = 0.0
    ema_every: Annotated[Count, About("optimizer", "steps between updates of that average", "STEPS")] = 1

    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        About("hardware", "where to compute", resume="free", training_only=False),
    ] = "auto"
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        About("hardware", "auto is mixed for training on a GPU, else fp32", resume="notice", training_only=False),
    ] = "auto"
    channels_last: Annotated[
        bool | None,
        About("hardware", "NHWC memory format (where it pays)", resume="kept", training_only=False),
    ] = None
    deterministic: Annotated[
        bool, About("hardware", "bit-reproducible at a fixed worker count; slower", resume="free")
    ] = False
    tf32: Annotated[
        bool | None,
        About("hardware", "TensorFloat-32 (in training, unless --precision fp32)", resume="kept", training_only=False),
    ] = None
    compile: Annotated[bool, About("hardware", "torch.compile the model's blocks", resume="kept")] = False
    gpu_decode: Annotated[bool, About("hardware", "decode training JPEGs on the device", resume="kept")] = False
    fp16_allreduce: Annotated[bool, About("hardware", "send gradients as fp16", resume="kept")] = False
    gradient_predivide_factor: Annotated[
        Positive, About("hardware", "divide gradients by this for their sum, against overflow", "X", "kept")
    ] = 1.0
    use_adasum: Annotated[bool, About("hardware", "combine gradients with Adasum instead of a sum")] = False
    sync_bn: Annotated[bool, About("hardware", "BatchNorm over all workers' micro-batches")] = False

    output: Annotated[
        PathText | None,
        About(
            "output",
            "the run's folder; naming it again resumes (runs/<arch>-<time>)",
            "DIR",
            "free",
            per_host=True,
            training_only=False,
        ),
    ] = None
    log_every: Annotated[Count, About("output", "steps between progress records", "STEPS", "kept")] = 50
    checkpoint_every: Annotated[
        Count | None, About("output", "steps between checkpoints, beside each epoch's", "STEPS", "kept")
    ] = None
    checkpoint_minutes: Annotated[
        Amount, About("output", "most time between checkpoints; 0 for no limit", "X", "kept")
    ] = 10
    checkpoint_format: Annotated[
        EpochPath | None,
        About("output", "also keep each epoch, such as in epoch-{epoch}.pt", "PATH", "kept", per_host=True),
    ] = None
    tensorboard: Annotated[bool, About("output", "write TensorBoard's files", resume="kept")] = True
    log_dir: Annotated[
        PathText | None, About("output", "their folder (tensorboard/ in the run's)", "DIR", "kept", per_host=True)
    ] = None
    wandb: Annotated[str | None, About("output", "log to this Weights & Biases project", "PROJECT", "kept")] = None
    profile: Annotated[bool, About("output", "write a PyTorch trace of five steps", resume="free")] = False

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(_explain(error)) from None
        for names in ALTERNATIVES:
            if len(given := [flag(name) for name in names if getattr(self, name) is not None]) > 1:
                raise InputError(f"{' and '.join(given)} set the same rate. Give only one of them.")

    def replace(self, **changes: Any) -> "TrainConfig":
        """A copy with these settings changed. None takes a setting back."""
        return layered([{name: value for name, value in given(self).items() if name not in changes}, changes])


def about(name: str) -> About:
    return next(item for item in TrainConfig.model_fields[name].metadata if isinstance(item, About))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_default(config: TrainConfig, name: str) -> bool:
    return getattr(config, name) == TrainConfig.model_fields[name].default


def given(config: TrainConfig) -> dict[str, Any]:
    """The settings that someone chose, as opposed to defaults."""
    return config.model_dump(exclude_unset=True, exclude_none=True)


def layered(levels: Iterable[Mapping[str, Any]]) -> TrainConfig:
    """Later levels win. One that sets a rate also overrides that rate's other spellings."""
    merged: dict[str, Any] = {}
    for level in levels:
        chosen = {name: value for name, value in level.items() if value is not None}
        for names in ALTERNATIVES:
            if chosen.keys() & names:
                merged = {name: value for name, value in merged.items() if name not in names}
        merged |= chosen
    return TrainConfig(**merged)


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        return f"There is no setting called {name}.{did_you_mean(name, TrainConfig.model_fields)}"
    reason = first["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable")[0]
    return f"{flag(name)} is {first['input']!r}, but {reason[0].lower()}{reason[1:]}."
