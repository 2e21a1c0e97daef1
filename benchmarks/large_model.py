"""Each worker's peak memory with a model of 1 GB under SGD, whose training needs 3.

    python -m benchmarks.large_model

A run has three epochs, and each ends with a validation and a new best checkpoint. A peak is the kernel's own high-water
mark of the resident size.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from hvdtrain import TrainConfig, Trainer

WIDTH, LAYERS, EPOCHS, STEPS = 4000, 16, 3, 3  # steps in an epoch


def work(output, epochs, passes):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    images = 2 * 4 * passes * STEPS
    data = torch.utils.data.TensorDataset(torch.randn(images, WIDTH), torch.zeros(images, dtype=torch.int64))
    config = TrainConfig(
        batch_size=4, batches_per_allreduce=passes, max_steps=epochs * STEPS, lr=0.01, best_metric="loss", output=output
    )
    trainer = Trainer(config, model=model, train_data=data, val_data=torch.utils.data.Subset(data, range(8)))
    trainer.fit()
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    sys.stdout.write(f"peak {trainer.rank} {peak:.2f}\n")  # MPI prefixes each write


def main():
    print("| | Rank 0 | Rank 1 |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        cases = {"a new run": ("a", EPOCHS, 1), "a resumed run": ("a", 2 * EPOCHS, 1), "accumulating": ("b", EPOCHS, 2)}
        for name, (run, *numbers) in cases.items():
            command = ["horovodrun", "-np", "2", sys.executable, "-m", __spec__.name, f"{folder}/{run}"]
            output = subprocess.run([*command, *map(str, numbers)], check=True, capture_output=True, text=True).stdout
            assert output.count("best so far") == EPOCHS, output
            peaks = [f"{peak} GB" for _, peak in sorted(re.findall(r"peak (\d) (\S+)", output))]
            print(f"| {name} | {' | '.join(peaks)} |", flush=True)


if __name__ == "__main__":
    work(sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[1:] else main()
