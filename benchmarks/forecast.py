"""What `--dry-run --workers 2` forecasts from one process, beside what 2 workers then take.

    python -m benchmarks.forecast IMAGES FASHION_MNIST [--only resnet18|small_cnn|link] [--rounds 3]

IMAGES has class folders of JPEG files. An epoch is timed from the run's first validation to its second. `link` puts the
workers in two network namespaces with 200 Mbit/s between them, which needs root.
"""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from PIL import Image, ImageOps

from tests.support import jobs
from tests.support.hosts import ADDRESSES, CABLE, two_hosts

RATE = "200Mbit"
_UNITS = {"MiB": 1 << 20, "GiB": 1 << 30}


def mirrored(source, target):
    """Writes each image's mirror image to validate on, since a run refuses to score its training images."""
    for path in source.glob("*/*"):
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        ImageOps.mirror(Image.open(path)).save(target / path.parent.name / path.name, "JPEG", quality=95)
    return target


def forecast(flags):
    text = jobs.run([sys.executable, "-m", "hvdtrain", *flags, "--dry-run", "--workers", 2])
    minutes, seconds = re.search(r"(?:(\d+)m)?([\d.]+) ?s an epoch", text).groups(0)
    sizes = re.search(r"memory +(\S+) (\w+) for a worker, and (\S+) (\w+)", text).groups()
    leader, other = (float(sizes[n].replace(",", "")) * _UNITS[sizes[n + 1]] for n in (2, 0))
    return 60 * int(minutes) + float(seconds), leader, other


def measured(launcher, flags):
    peaks = {}

    def has_two_epochs():
        for process in workers:
            with contextlib.suppress(OSError, TypeError, psutil.Error):
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
                peaks[process.environ()["OMPI_COMM_WORLD_RANK"]] = int(peak) << 10
        return len(jobs.records(output, "validation")) >= 2

    with tempfile.TemporaryDirectory(dir=".") as output:
        with jobs.Job([*launcher, sys.executable, "-m", "hvdtrain", *flags, "--output", output]) as job:
            job.until(lambda: jobs.records(output, "step"))
            workers = [x for x in job.processes() if x.cmdline()[1:3] == ["-m", "hvdtrain"]]
            while not has_two_epochs():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.process.wait(1)
                assert job.code is None, job.output
        first, second = jobs.records(output, "validation")[:2]
    return second["time"] - first["time"], peaks["0"], peaks["1"]


def compare(title, launcher, flags, of_forecast, rounds):
    pairs = [(forecast([*flags, *of_forecast]), measured(launcher, flags)) for _ in range(rounds)]
    cells = []
    for place, (unit, name) in enumerate(((1, "s"), (1e9, "GB"), (1e9, "GB"))):
        ratios = [said[place] / real[place] for said, real in pairs]
        real = statistics.median(real[place] for _, real in pairs) / unit
        cells.append(f"{real:.3g} {name} | {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs=2, type=lambda name: Path(name).resolve())
    parser.add_argument("--only", choices=["resnet18", "small_cnn", "link"])
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    print("| | An epoch | Forecast (range) | Rank 0's memory | Forecast | Rank 1's | Forecast |\n|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        validation = mirrored(asked.folders[0], Path(scratch, "mirrored"))
        resnet = ["--arch", "resnet18", "--train-dir", asked.folders[0], "--val-dir", validation, "-b", 16]
        Path("classes.txt").write_text("\n".join(sorted(folder.name for folder in validation.iterdir())))
        resnet += ["--classes", Path(scratch, "classes.txt")]  # Folders with one image each would be refused.
        local = jobs.launcher(2, "mpi", fresh=True)
        if asked.only in (None, "resnet18"):
            compare("ResNet-18 from JPEG files", local, resnet, [], asked.rounds)
        if asked.only in (None, "small_cnn"):
            flags = ["--arch", "small_cnn", "--data", asked.folders[1]]
            compare("`small_cnn` on Fashion-MNIST", local, flags, [], asked.rounds)
        if asked.only in (None, "link"):
            with two_hosts(Path(scratch)) as hosts:
                hosts.limit(RATE)
                where = ["-H", ",".join(f"{x}:1" for x in ADDRESSES), "--network-interface", CABLE, "--disable-cache"]
                launcher = [*hosts.on(0), *local, *where]
                print(jobs.run([*launcher, sys.executable, "-m", "hvdtrain", "calibrate"]), file=sys.stderr)
                flags = [*resnet, "--threads", 1]  # each host would take all cores for its own
                compare(f"ResNet-18 over {RATE}/s", launcher, flags, ["--bandwidth", RATE], asked.rounds)
