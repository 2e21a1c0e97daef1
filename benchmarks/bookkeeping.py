"""What the plan costs one worker for a step, by the number of workers.

python -m benchmarks.bookkeeping
"""

import itertools
import time
from statistics import median

from hvdtrain.plan.steps import Plan, Progress

IMAGES, BATCH, STEPS, ROUNDS = 14_197_122, 32, 400, 9  # ImageNet-21k, so that an epoch has that many steps


def seconds_a_step(workers):
    """The step, the worker's micro-batches, and what its loaders are to load."""
    plan, rank = Plan(IMAGES, BATCH, BATCH * workers, epochs=1), workers - 1
    steps = zip(plan.steps(Progress()), plan.requests(Progress(), rank, workers), strict=True)
    next(steps)  # which shuffles the epoch
    began = time.perf_counter()
    for step, _ in itertools.islice(steps, STEPS):
        plan.micro_batches(step, rank, workers)
    return (time.perf_counter() - began) / STEPS


if __name__ == "__main__":
    rounds = [{workers: seconds_a_step(workers) for workers in (8, 128, 1024)} for _ in range(ROUNDS)]
    for workers in rounds[0]:
        micros, ratio = median(1e6 * r[workers] for r in rounds), median(r[workers] / r[8] for r in rounds)
        print(f"{workers:,} workers: {micros:.0f} microseconds a step, {ratio:.2f}x that of 8")
