"""A small process beside each worker, which kills the worker if it is so frozen that even its watchdog has stopped.

The watchdog writes it a line of JSON at every tick. It does not import hvdtrain, so that it starts at once.
"""

import contextlib
import json
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import Any

_TICK = 0.5


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
    return False


def _descendants(pid: int) -> list[int]:
    children: list[int] = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, path.read_text().split())
    return [*children, *(further for child in children for further in _descendants(child))]


def _kill(worker: int, orders: dict[str, Any], seconds: float) -> None:
    message = f"{orders['name']} has been frozen for {seconds:.0f} s, and is killed. {orders['outcome']}"
    with contextlib.suppress(OSError):
        os.write(2, f"hvdtrain: error: {message}\n".encode())
    # The status is written in a child process, since the run folder's mount may be what has hung.
    status = orders["status"]
    if status and os.fork() == 0:
        with contextlib.suppress(OSError, ValueError):
            if json.loads(Path(status["path"]).read_bytes())["state"] == "running":
                new = Path(status["path"]).with_name(".status.new")
                new.write_text(json.dumps(status["content"] | {"message": message}, indent=2) + "\n")
                new.chmod(os.stat(status["path"]).st_mode)
                new.replace(status["path"])
        os._exit(0)
    victims = [pid for pid in _descendants(worker) if pid != os.getpid()]
    time.sleep(_TICK)
    for pid in (*victims, worker):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def main(worker: int) -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: signals.append(number))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    orders: dict[str, Any] = {}
    unread, silent = b"", 0.0  # silence is counted in ticks, so a suspension of the whole job does not count
    while os.getppid() == worker:
        if select.select([0], [], [], _TICK)[0]:
            received = os.read(0, 1 << 16)
            if not received:
                return
            *lines, unread = (unread + received).split(b"\n")
            if lines:
                orders = json.loads(lines[-1])
            silent = 0
        elif orders:
            silent += _TICK
            if_stopped = orders["after_a_signal" if signals else "if_stopped"]
            if silent >= orders["seconds"] or (silent >= if_stopped and _is_stopped(worker)):
                return _kill(worker, orders, silent)


if __name__ == "__main__":
    main(int(sys.argv[1]))
