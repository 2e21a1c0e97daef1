"""Whole training jobs side by side.

    python -m benchmarks.training FOLDER

FOLDER has class folders of JPEG files, which are linked into a data set of the size that a workload needs. Every job
has the same model, files, batch and cores. Its steps are timed once they are steady. The rounds are interleaved.
The compiled peer is set against hvdtrain --compile. Both keep their compiled code from round to round.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median

import psutil
import torch

GPUS = torch.cuda.device_count()
CLASSES = 10
# glibc then keeps freed memory, as an expert has it on a CPU. hvdtrain sees to that itself.
KEEP_MEMORY = {} if GPUS else {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_MAX_": "0"}
COMPILED_CODE = Path(tempfile.gettempdir(), f"hvdtrain-benchmarks-{os.getuid()}")


@dataclass(frozen=True)
class Contender:
    script: str
    launcher: str = "torchrun"
    alone: bool = False  # for the tuned peer
    settings: dict = field(default_factory=dict)  # for hvdtrain; the tuned peer follows "compile"


OURS, TUNED = Contender("ours", "horovodrun"), Contender("tuned_ddp")
CONTENDERS = {
    "hvdtrain": OURS,
    "hvdtrain under torchrun": Contender("ours"),
    "hvdtrain --exact": replace(OURS, settings={"exact": True}),
    "hvdtrain --compile": replace(OURS, settings={"compile": True}),
    "tuned DDP": TUNED,
    "tuned DDP, compiled": replace(TUNED, settings={"compile": True}),
    "no communication": replace(TUNED, alone=True),
    "plain DDP": Contender("plain_ddp"),
    "plain Horovod": Contender("plain_horovod", "horovodrun"),
    "Accelerate": Contender("plain_accelerate"),
}


@dataclass(frozen=True)
class Workload:
    arch: str
    size: int
    batch: int
    steps: int
    warm_steps: int  # the first ones, which are not timed
    val_batches: int = 1  # for each worker
    reads_files: bool = True
    shards_validation: bool = True  # in the plain peers. Without, it is validation that is timed.
    lr: float = 0.001


WORKLOADS = {
    "thin": Workload("benchmarks.thin:resnet50", 8, 2, steps=700, warm_steps=100, reads_files=False),
    "resnet18": Workload("resnet18", 64, 32, steps=35, warm_steps=5),
    "resnet50": Workload("resnet50", 224, 16, steps=9, warm_steps=3),
    "resnet50-8": Workload("resnet50", 224, 8, steps=13, warm_steps=3),
    "vit": Workload("timm:vit_tiny_patch16_224", 224, 8, steps=24, warm_steps=4),
    "validation": Workload("resnet18", 224, 16, steps=1, warm_steps=1, val_batches=8, shards_validation=False),
}
if GPUS:
    for name in ("resnet18", "resnet50", "vit"):
        WORKLOADS[name] = replace(WORKLOADS[name], batch=256, steps=130, warm_steps=50)
    WORKLOADS["resnet50-8"] = replace(WORKLOADS["resnet50-8"], steps=250, warm_steps=50)
    WORKLOADS["validation"] = replace(WORKLOADS["validation"], batch=128, val_batches=32)


def link_data_set(source, root, sizes):
    files = itertools.cycle(sorted(path for path in source.resolve().glob("*/*") if path.is_file()))
    for split, size in sizes.items():
        for number, file in zip(range(size), files, strict=False):
            (folder := root / split / f"class{number % CLASSES}").mkdir(parents=True, exist_ok=True)
            (folder / f"{number}{file.suffix}").symlink_to(file)


@contextlib.contextmanager
def data_set(source, work, workers):
    """Yields its folder, or None if the workload trains on ready tensors."""
    with tempfile.TemporaryDirectory() as folder:
        if work.reads_files:
            images = work.batch * workers
            link_data_set(source, Path(folder), {"train": work.steps * images, "val": work.val_batches * images})
        yield folder if work.reads_files else None


def command(contender, work, workers, data):
    launchers = {
        "horovodrun": ["horovodrun", "-np", workers, sys.executable],
        "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", workers],
    }
    task = json.dumps(asdict(work) | asdict(contender) | {"workers": workers, "data": data, "classes": CLASSES})
    return [*launchers[contender.launcher], "-m", f"benchmarks.peers.{contender.script}", task]


def watch(job, deadline):
    """CPU-seconds of all the job's processes, and the peak resident memory of the largest."""
    seconds, peak = {}, 0
    while job.poll() is None:
        if time.monotonic() > deadline:
            for process in (*job.children(recursive=True), job):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise TimeoutError("the time is up")
        with contextlib.suppress(psutil.Error, OSError):
            for process in (job, *job.children(recursive=True)):
                seconds[process.pid] = sum(process.cpu_times()[:2])
                if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = max(peak, int(found[1]) * 1024)
        time.sleep(0.5)
    return sum(seconds.values()), peak


def measure(contender, work, workers, data, deadline=math.inf):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "HVDTRAIN_CACHE": f"{data or folder}/.cache"}
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", str(COMPILED_CODE))
        if contender.script != "ours":
            env |= KEEP_MEMORY
        began, words = time.time(), [str(word) for word in command(contender, work, workers, data)]
        job = psutil.Popen(words, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        cpu_seconds, peak = watch(job, deadline)
        if job.returncode:
            log.seek(0)
            raise RuntimeError(f"{contender} failed:\n{log.read()}")
        times = [json.loads(line) for line in Path(folder, "times.jsonl").read_text().splitlines()]
    batches, first, last = work.steps - work.warm_steps, "warm", "last_step"
    if not work.shards_validation:
        batches, first, last = work.val_batches, "last_step", "validated"
    seconds = max(worker[last] - worker[first] for worker in times) / batches
    start = max(worker["first_step"] for worker in times) - began
    return {"rate": work.batch * workers / seconds, "step": seconds, "start": start, "cpu": cpu_seconds, "peak": peak}


def table(rounds):
    yield "| | Images/s (range) | ms a batch | hvdtrain against it (range) | First step | CPU-seconds | Peak memory |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for name in rounds[0]:
        rates = [results[name]["rate"] for results in rounds]
        is_compiled_peer = name == "tuned DDP, compiled" and "hvdtrain --compile" in rounds[0]
        ours = "hvdtrain --compile" if is_compiled_peer else "hvdtrain"
        ratios = [results[ours]["rate"] / results[name]["rate"] for results in rounds]
        ratio = "" if name == "hvdtrain" else f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        step, start, cpu, peak = (median(r[name][key] for r in rounds) for key in ("step", "start", "cpu", "peak"))
        speed = f"{median(rates):,.1f} ({min(rates):,.1f}-{max(rates):,.1f})"
        yield f"| {name} | {speed} | {1000 * step:,.1f} | {ratio} | {start:.1f} s | {cpu:.0f} | {peak / 1e9:.2f} GB |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=GPUS or 2)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--against", nargs="+", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    options = parser.parse_args()
    if not any(options.folder.glob("*/*")):
        parser.error(f"{options.folder} should hold class folders of JPEG files")
    device = torch.cuda.get_device_name() if GPUS else f"{len(os.sched_getaffinity(0))} CPU cores"
    print(f"{options.workers} workers on {device}, torch {torch.__version__}, medians of {options.rounds} rounds")
    for title in options.only:
        work, names, rounds = WORKLOADS[title], ["hvdtrain", *options.against], []
        with data_set(options.folder, work, options.workers) as data:
            for number in range(options.rounds):
                order = names[::-1] if number % 2 else names
                results = {name: measure(CONTENDERS[name], work, options.workers, data) for name in order}
                rounds.append({name: results[name] for name in names})
        print(f"\n{title}: {work.arch} at {work.size} px, batch {work.batch}\n", *table(rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
