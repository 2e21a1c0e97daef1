"""Words the header that a run prints when it begins, and the summary that it prints when it ends."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from hvdtrain.cluster.base import Cluster
from hvdtrain.config.schema import TrainConfig, part
from hvdtrain.data.augmentation.policies import replaces_color_jitter
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.augmentation.transforms import RandomCropAndFlip, RandomShift, Transform
from hvdtrain.data.decoding.sizes import scaled, short_side, shown
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.loading.gpu_decode import DecodedOnDevice
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.own.dataset import UserSplit
from hvdtrain.data.own.streams import Stream
from hvdtrain.data.own.transform import TransformedImages
from hvdtrain.data.split import Data, Split
from hvdtrain.models import heads
from hvdtrain.plan.steps import Plan, Progress, even_batch_size
from hvdtrain.reporting.console import scores, uncertainty
from hvdtrain.results import FitResult
from hvdtrain.run.assembly import Components
from hvdtrain.step.lr import LearningRate
from hvdtrain.system import limits
from hvdtrain.system.terminal import duration
from hvdtrain.system.text import printable, quoted, some

DEMO = "This is the demo, on generated images. For real data: --data DIR, with train/ and val/ class folders."


def count(number: int, noun: str) -> str:
    """Writes a number with its noun in the singular or the plural, such as "1 class" or "1,000 classes"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}es" if noun.endswith("s") else f"{number:,} {noun}s"


def data_and_workers(components: Components, cluster: Cluster, *, names_splits: bool = True) -> list[str]:
    """Returns the header's lines on the data, the model, the preprocessing and the workers."""
    data, hardware = components.data, components.hardware
    sizes = [_size(name, split) if names_splits else f"{len(split):,}" for name, split in data.splits.items()]
    noun = "samples" if isinstance(data.train or data.val, UserSplit | Stream) else "images"
    classes = f", {count(len(data.classes), components.task.form.output_noun)}" if data.classes else ""
    if data.target_scale:
        classes += f" ({some(data.classes, 4)})"
    parameters = sum(parameter.numel() for parameter in components.model.parameters())
    precision = hardware.precision if data.train else hardware.validation_precision
    model = f"model    {components.config.arch}, {parameters:,} parameters, {precision}"
    if components.config.recipe and data.train:
        model += f", recipe {components.config.recipe}"
    if hardware.channels_last:
        model += ", channels_last"
    lines = [
        f"data     {printable(data.description)}: {' and '.join(sizes)} {noun}{classes}{passed_over(data)}",
        model,
        *_input(components),
        workers_line(cluster, components.prefetcher),
    ]
    return [DEMO, *lines] if data.is_demo else lines


def _input(components: Components) -> list[str]:
    """Returns the header's lines on preprocessing and augmentation, or none for a user's own data set."""
    config, train = components.config, components.data.train
    if isinstance(train or components.data.val, UserSplit | Stream):
        return []
    lines = ["input    your val_transform"]
    if not isinstance(components.data.val, TransformedImages):
        orientation = "photos upright" if config.exif_rotate else "photos as stored, whatever their EXIF tags say"
        lines = [f"input    {_size_and_channels(part(config, Preprocessing))}; {orientation}"]
    if isinstance(train, TransformedImages):
        lines.append(f"augment  {', '.join(['your transform', *_mixing(config)])}")
    elif isinstance(train, ImageSplit | DecodedOnDevice):
        lines.append(f"augment  {', '.join([*_augmentations(config, train.transform), *_mixing(config)])}")
    return lines


def _size_and_channels(asked: Preprocessing) -> str:
    text = f"{shown(asked.image_size)} px"
    if asked.resize_mode != "crop":
        text += f", whole images {'padded' if asked.resize_mode == 'pad' else 'squashed'} to that"
    elif asked.squash or asked.resize_size != short_side(asked.image_size):
        before = scaled(asked.image_size, asked.resize_size)
        kind = ("a square of " if asked.squash else "a short side of ") if isinstance(before, int) else ""
        text += f" from {kind}{shown(before)}"
    if asked.bands:
        text += f"; bands {' '.join(map(str, asked.bands))} of {asked.stored_bands}"
    elif asked.has_bands:
        text += f"; all bands, {asked.stored_bands}"
    elif asked.channel_count == 1:
        text += "; grey"
    if asked.has_bands and asked.pixel_range:
        text += ", clipped to {:g} to {:g}".format(*asked.pixel_range)
    return text


def _augmentations(config: TrainConfig, transform: Transform) -> list[str]:
    assert isinstance(transform, RandomShift | RandomCropAndFlip)
    if isinstance(transform, RandomShift):
        steps, hflip = [f"shifts of up to {transform.reach} px" if transform.reach else "no shifts"], transform.flips
    elif transform.keeps_shape and transform.min_area == 1:
        steps, hflip = ["no crops"], transform.hflip
    else:
        steps, hflip = [f"crops of {100 * transform.min_area:g}% to 100% of the area"], transform.hflip
    if config.start_size:
        steps[0] += f" at {shown(scaled(transform.size, config.start_size))} px and later {shown(transform.size)}"
    elif transform.size != config.image_size:
        steps[0] += f" at {shown(transform.size)} px"
    has_jitter = config.color_jitter and not replaces_color_jitter(config.auto_augment)
    further = {
        "no flips": not (hflip or transform.vflip),
        "horizontal flips": hflip and not config.alternate_flips,
        "horizontal flips in every other epoch": hflip and config.alternate_flips,
        "vertical flips": transform.vflip,
        f"auto-augment {config.auto_augment}": config.auto_augment != "none",
        f"colour jitter {config.color_jitter:g}": has_jitter,
        f"erasing {config.random_erase:g}": config.random_erase,
    }
    return steps + [name for name, is_used in further.items() if is_used]


def _mixing(config: TrainConfig) -> list[str]:
    steps = {
        f"mixup {config.mixup_alpha:g}": config.mixup_alpha and config.mixup_prob,
        f"CutMix {config.cutmix_alpha:g}": config.cutmix_alpha and config.mixup_prob,
        f"{config.repeats} repeats": config.repeats > 1,
    }
    return [name for name, is_used in steps.items() if is_used]


def passed_over(data: Data) -> str:
    files = Counter(data.passed_over)
    kinds = some([f"{number:,} {kind}" for kind, number in files.most_common()], 4)
    return f"; {count(files.total(), 'file')} passed over ({kinds})" if files else ""


def _size(name: str, split: Split) -> str:
    if not isinstance(split, Stream):
        return f"{len(split):,} {name}"
    return f"{'one shared stream' if split.is_shared else 'a stream for each worker'} of {name}"


def workers_line(cluster: Cluster, prefetcher: Prefetcher) -> str:
    hardware = prefetcher.hardware
    line = f"workers  {cluster.size} ({cluster.engine}{', elastic' if cluster.elastic else ''}) on {hardware.name}, "
    line += f"{'each with' if cluster.size > 1 else 'with'} {count(hardware.threads, 'thread')}"
    if prefetcher.processes:
        line += f" and {count(prefetcher.processes, 'loader')}"
    return f"{line}; exact" if hardware.is_exact else line


def shuffle_lines(plan: Plan, split: Split | None) -> list[str]:
    """Returns the header's line on shuffling, which is there only for data in shards or at an address."""
    cache = f"; a cache of {limits.shown(split.cache.limit)}" if split and split.cache else ""
    if split and split.cache and split.cache.is_cut_to_fit:
        cache += ", since its disk has no room for --cache-size"
    if lanes := plan.lanes:
        windows = f"{count(lanes.count, 'lane')} with windows of about {lanes.window:,} images"
        return [f"shuffle  shards: {len(lanes.shards):,} in {windows}{cache}"]
    return [f"shuffle  global{cache}"] if cache or (split and split.shard_sizes() is not None) else []


def batch_line(plan: Plan, workers: int, may_reach: int | None) -> str:
    utilisation = plan.utilisation(workers)
    line = (
        f"batch    {plan.global_batch:,} a step, in micro-batches of {plan.batch_size}; utilisation {utilisation:.0%}"
    )
    if may_reach:
        return f"{line}; it adapts, up to {may_reach:,} a step"
    better = even_batch_size(min(plan.global_batch, plan.size or plan.global_batch), workers, plan.batch_size)
    then = dataclasses.replace(plan, batch_size=better).utilisation(workers)
    if better > 1 and then > utilisation + 0.05:
        line += f" (--batch-size {better} --global-batch-size {plan.global_batch} would give {then:.0%})"
    return line


def head_rate(components: Components) -> str:
    """Words --head-lr-factor for `lr_line`, and names the layers that get it."""
    factor, model = components.config.head_lr_factor, components.model
    if not factor:
        return ""
    found = heads.of_every_task(model, heads.width(model, len(components.data.classes)))
    names = [f"model.{name}".rstrip(".") for name in found]
    return f", and {factor:g} times that for the head ({some(names)})"


def lr_line(of_run: LearningRate, head: str = "") -> str:
    schedule = of_run.schedule
    factor = "a tenth" if schedule.decay_rate == 0.1 else f"times {schedule.decay_rate:g}"
    milestones = " ".join(f"{epoch:.4g}" for epoch in schedule.milestones[:6]) or "none"
    if len(schedule.milestones) > 6:
        milestones += " and so on"
    decay = {
        "step": f"{factor} at epochs {milestones}",
        "cosine": f"cosine to {schedule.floor:g}",
        "linear": f"linearly to {schedule.floor:g}",
        "poly": f"polynomially to {schedule.floor:g}, with power {schedule.power:g}",
        "constant": "constant",
    }[schedule.decay]
    warms = schedule.warmup and schedule.start != schedule.peak
    warmup = f"warmup from {schedule.start:.4g} until epoch {schedule.warmup:.4g}, then " if warms else ""
    decay = f"{type(of_run.scheduler).__name__}" if of_run.scheduler else decay
    pace = "" if schedule.changes_every_step else "; it changes once an epoch"
    return f"lr       {schedule.peak:.4g} ({of_run.derivation}){head}; {warmup}{decay}{pace}"


def run_line(plan: Plan, progress: Progress, folder: object) -> str:
    resumed = f", resumed after step {progress.step:,}" if progress.step else ""
    steps = f", {count(last, 'step')}" if (last := plan.last_step(progress)) else ""
    return f"run      {folder}: {count(plan.epochs, 'epoch')}{steps}{resumed}"


def finished(result: FitResult, plan: Plan, seconds: float, images_per_s: float, classes: Sequence[str]) -> list[str]:
    speed = f", training at {images_per_s:,.0f} images/s" if images_per_s else ""
    lines = [f"Finished at step {result.step:,} in {duration(seconds)}{speed}."]
    if result.epoch < plan.epochs and result.step != plan.max_steps:
        lines.append(f"It stopped early, after epoch {result.epoch}: the score has not improved within --patience.")
    elif result.epoch < plan.epochs:
        lines.append(f"That is --max-steps. To go on, run again without it, with {_output(result.output)}")
    return lines + outcome(result, classes)


def outcome(result: FitResult, classes: Sequence[str]) -> list[str]:
    lines = [f"last  {quoted(result.output / 'last.pt')}"]
    if result.validation:
        lines[0] += f"  {scores(result.validation, classes)}"
    if result.best:
        lines.append(f"best  {quoted(result.output / 'best.pt')}  {scores(result.best, classes)}")
    if result.test:
        lines.append(f"test  {scores(result.test, classes)}")
    for title, scored in (("The best ", result.best), ("The test's ", result.test)):
        lines += uncertainty(scored, title) if scored else []
    return [*lines, f"model_digest  {result.model_digest}"]


def stopped(step: int, folder: object) -> str:
    return f"Stopped and saved after step {step:,}. To resume, run the same command with {_output(folder)}"


def _output(folder: object) -> str:
    return f"--output {quoted(folder)}"
