"""Runs commands while worker 1 is stopped for nine tenths of the time. In the last, a bit of its sums flips."""

import json
import os
import subprocess
import sys

from hvdtrain.cli import main
from hvdtrain.cluster import launcher
from hvdtrain.cluster.engines import horovod
from hvdtrain.forecast import calibrate, timed_steps

BRAKE = "while kill -STOP $0; do sleep 0.09; kill -CONT $0; sleep 0.01; [ -e released ] && exit; done"
calibrate._SIZES, calibrate._MOST_REPEATS, calibrate._ROUND_SECONDS = (1 << 10, 1 << 20), 3, 0.2
timed_steps.SECONDS = 0.1
slowed, dry, flipped = map(json.loads, sys.argv[1:])


def braked(work, team, rates=calibrate._rates):
    if launcher.rank() != 1:
        return rates(work, team)
    with subprocess.Popen(["sh", "-c", BRAKE, str(os.getpid())]):
        found = rates(work, team)
        open("released", "w").close()
    os.remove("released")
    return found


def flipping(channel, finish=horovod._Channel.finish):
    finish(channel)
    channel._carrier.grad[5] += launcher.rank()


calibrate._rates = braked
assert main(slowed) == main(dry) == 0
horovod._Channel.finish = flipping
sys.exit(main(flipped))
