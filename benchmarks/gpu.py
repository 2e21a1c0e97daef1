"""ResNet-50 on one GPU: beside the tuned peer by input, batch size and compiling, and what other options cost.

    python -m benchmarks.gpu FOLDER

Each case runs once, and its line is printed as it ends. Without a GPU it is a rehearsal at a small size.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.training import GPUS, OURS, TUNED, Contender, Workload, data_set, measure

WORK = Workload("resnet50", 224, 256, steps=100, warm_steps=40) if GPUS else Workload("resnet50", 32, 4, 3, 1)
# Ready tensors have no loaders that run ahead, so fewer steps are enough.
BRIEF = replace(WORK, steps=40, warm_steps=10) if GPUS else WORK
# At 32 images a GPU, as in Goyal's recipe, it is the host that sets the pace.
SMALL = replace(WORK, batch=32, steps=250, warm_steps=50) if GPUS else replace(WORK, batch=2)


class Case(NamedTuple):
    title: str
    contender: Contender
    against: str | None = None  # the title of the case that it is compared with
    input: str = "ready"
    work: Workload = BRIEF


def ours(**settings):
    return replace(OURS, settings=settings)


# The most telling come first.
CASES = [
    Case("tuned DDP", TUNED),
    Case("bf16", ours(precision="bf16"), "tuned DDP"),
    Case("tuned DDP, JPEG files", TUNED, input="files", work=WORK),
    Case("JPEG files", OURS, "tuned DDP, JPEG files", input="files", work=WORK),
    Case("tuned DDP, small batch", TUNED, work=SMALL),
    Case("small batch", OURS, "tuned DDP, small batch", work=SMALL),
    Case("tuned DDP, compiled", replace(TUNED, settings={"compile": True}), "tuned DDP"),
    Case("--compile", ours(compile=True), "tuned DDP, compiled"),
    Case("a pack", OURS, "tuned DDP, JPEG files", input="pack", work=WORK),
    Case("fp16", ours(precision="fp16"), "bf16"),
    Case("--exact", ours(exact=True), "bf16"),
    Case("--deterministic", ours(deterministic=True), "bf16"),
    Case("fp32 with TF32", ours(precision="fp32", tf32=True), "bf16"),
    Case("JPEG files and --gpu-decode", ours(gpu_decode=True), "JPEG files", input="files", work=WORK),
]


def fill_compilers_cache(deadline):
    """Takes a few steps of the compiled cases. They run under torchrun, so Horovod can be built meanwhile."""
    for case in CASES:
        if case.contender.settings.get("compile"):
            few_steps = replace(case.work, steps=3, warm_steps=1)
            try:
                measure(replace(case.contender, launcher="torchrun"), few_steps, 1, None, deadline)
            except (RuntimeError, TimeoutError) as error:
                print(f"{case.title} will have to compile when it is timed: {str(error)[-2000:]}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="after which cases are cut short or left out")
    parser.add_argument("--only-compile", action="store_true", help="fill torch.compile's cache, and time nothing")
    options = parser.parse_args()
    deadline, rates = time.monotonic() + options.seconds, {}
    if options.only_compile:
        return fill_compilers_cache(deadline)
    with data_set(options.folder, WORK, 1) as files, tempfile.TemporaryDirectory() as folder:
        inputs = {"ready": None, "files": files, "pack": f"{folder}/pack"}
        packing = [sys.executable, "-m", "hvdtrain", "pack", files, inputs["pack"]]
        subprocess.run(packing, check=True, stdout=subprocess.DEVNULL)
        print(f"{WORK.arch} at {WORK.size} px, from ready tensors unless the row says otherwise\n")
        print("| | Batch | Images/s | Against |\n|---|--:|--:|---|")
        for title, contender, other, kind, work in CASES:
            try:
                rates[title] = measure(contender, work, 1, inputs[kind], deadline)["rate"]
            except (RuntimeError, TimeoutError) as error:
                print(f"| {title} | {work.batch} | not measured | {str(error)[-2000:]} |", flush=True)
                continue
            against = f"{rates[title] / rates[other]:.2f}x {other}" if other in rates else ""
            print(f"| {title} | {work.batch} | {rates[title]:,.0f} | {against} |", flush=True)
    return len(rates) < len(CASES)


if __name__ == "__main__":
    raise SystemExit(main())
