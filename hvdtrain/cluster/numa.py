"""Moves workers that a launcher has bound to cores far from their GPU.

srun and mpirun deal workers to the sockets in turn, while a host's GPUs are numbered socket by socket. That binds half
of the workers to the wrong one. They trade their cores, so the job as a whole stays on those that it was given.
"""

import contextlib
import os
import socket

from hvdtrain.cluster import launcher
from hvdtrain.cluster.team import Team
from hvdtrain.system.notices import Notices


def is_far(cores: set[int], near: set[int]) -> bool:
    """Returns whether none of a worker's cores is among those near its GPU, if the kernel has said which those are."""
    return bool(near) and not cores & near


def traded(bound: list[set[int]], near: list[set[int]]) -> list[set[int]]:
    """Returns the cores for each of a host's workers, once those that are far from their GPU have swapped theirs."""
    cores = list(bound)
    for worker in range(len(cores)):
        for other in range(len(cores)):
            are_both_far = is_far(cores[worker], near[worker]) and is_far(cores[other], near[other])
            if are_both_far and cores[other] & near[worker]:
                cores[worker], cores[other] = cores[other], cores[worker]
    return cores


def move_near_gpu(near: set[int], team: Team, notices: Notices) -> None:
    """Binds this worker to cores `near` its GPU, if another has them to trade. All workers call it together."""
    if not launcher.is_launched():  # the user has chosen the cores, or a forecast has
        return
    host, mine = socket.gethostname(), os.sched_getaffinity(0)
    everyones = team.gather((host, mine, near))
    if not any(is_far(cores, theirs) for _, cores, theirs in everyones):
        return
    ranks = [rank for rank, (name, _, _) in enumerate(everyones) if name == host]
    after = traded([everyones[rank][1] for rank in ranks], [everyones[rank][2] for rank in ranks])
    if (cores := after[ranks.index(team.cluster.rank)]) != mine:
        _bind_all_threads(cores)
    still_far = sum(team.gather(is_far(os.sched_getaffinity(0), near)))
    if still_far:
        notices.add(
            f"{still_far} of the {len(everyones)} workers may use only cores that are far from their GPU, which slows "
            "loading. Ask for all of a host's cores, and give srun --cpu-bind=none or mpirun --bind-to none."
        )


def _bind_all_threads(cores: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # the thread has ended, or a cgroup holds this worker to its own cores
            os.sched_setaffinity(int(thread), cores)
