"""ResNet-50 on one GPU: from each kind of input beside the tuned peer, and what precision and --compile gain.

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

from benchmarks.training import GPUS, OURS, TUNED, Workload, data_set, measure

WORK = Workload("resnet50", 224, 256, steps=100, warm_steps=40) if GPUS else Workload("resnet50", 32, 4, 3, 1)
# A title, the contender, its input, and the case that it is compared with. The most telling come first.
CASES = [
    ("tuned DDP, ready tensors", TUNED, "ready", None),
    ("bf16, ready tensors", replace(OURS, settings={"precision": "bf16"}), "ready", "tuned DDP, ready tensors"),
    ("tuned DDP, JPEG files", TUNED, "files", None),
    ("JPEG files", OURS, "files", "tuned DDP, JPEG files"),
    ("a pack", OURS, "pack", "tuned DDP, JPEG files"),
    ("fp32 with TF32", replace(OURS, settings={"precision": "fp32", "tf32": True}), "ready", "bf16, ready tensors"),
    ("fp16", replace(OURS, settings={"precision": "fp16"}), "ready", "bf16, ready tensors"),
    (
        "bf16 and --compile",
        replace(OURS, settings={"precision": "bf16", "compile": True}),
        "ready",
        "bf16, ready tensors",
    ),
    ("JPEG files and --gpu-decode", replace(OURS, settings={"gpu_decode": True}), "files", "JPEG files"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="after which cases are cut short or left out")
    options = parser.parse_args()
    deadline, rates = time.monotonic() + options.seconds, {}
    with data_set(options.folder, WORK, 1) as files, tempfile.TemporaryDirectory() as folder:
        inputs = {"ready": None, "files": files, "pack": f"{folder}/pack"}
        packing = [sys.executable, "-m", "hvdtrain", "pack", files, inputs["pack"]]
        subprocess.run(packing, check=True, stdout=subprocess.DEVNULL)
        print(f"{WORK.arch} at {WORK.size} px, batch {WORK.batch}\n\n| | Images/s | Against |\n|---|--:|---|")
        for title, contender, kind, other in CASES:
            try:
                rates[title] = measure(contender, WORK, 1, inputs[kind], deadline)["rate"]
            except (RuntimeError, TimeoutError) as error:
                print(f"| {title} | not measured | {str(error)[-2000:]} |", flush=True)
                continue
            against = f"{rates[title] / rates[other]:.2f}x {other}" if other in rates else ""
            print(f"| {title} | {rates[title]:,.0f} | {against} |", flush=True)
    return len(rates) < len(CASES)


if __name__ == "__main__":
    raise SystemExit(main())
