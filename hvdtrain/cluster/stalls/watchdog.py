"""A thread in each worker, which ends the job when no worker has made progress for --stall-timeout.

Watchdogs do not communicate while all is well. One that has been idle for a while asks those of lower rank, and the
lowest that answers is the *judge*: it asks everyone, prints the cause, writes the status, and tells all to exit.
"""

import asyncio
import contextlib
import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil

from hvdtrain.cluster import ending, launcher
from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.stalls import peers, sentinel, verdict
from hvdtrain.cluster.stalls.observer import Observer
from hvdtrain.cluster.stalls.peers import Message, Peer
from hvdtrain.cluster.stalls.verdict import Report, Rules, Verdict
from hvdtrain.cluster.stopping import StopRequests, signals_blocked
from hvdtrain.errors import Stopped
from hvdtrain.system import files
from hvdtrain.system.terminal import note, say

EXIT_CODE = 75  # EX_TEMPFAIL: trying again may help
_TICK = 0.5
_OUTCOMES = {"drop": "The job goes on without it.", "end": "The same command resumes from the last checkpoint."}
_ABSENT = {
    "silent": "frozen, or its host is cut off: it does not answer",
    "gone": "no longer in the run",
    "unknown": "out of reach",
}

# Given a state, an exit code and a message, returns the path of the run's status file and its content.
Status = Callable[[str, int, str], tuple[Path, dict[str, Any]] | None]


class Watchdog:
    """Watches the thread that enters its `with` block, and ends the job if all workers stall.

    A timeout of None means the default, and 0 turns the watchdog off.
    """

    def __init__(self, seconds: float | None, stop: StopRequests | None = None) -> None:
        timeout = verdict.DEFAULT_SECONDS if seconds is None else seconds or math.inf
        self._rules = Rules(seconds=timeout, is_strict=bool(seconds), is_elastic=launcher.is_elastic())
        self._stop, self._is_asked_to_stop = stop, False
        self._cluster: Cluster | None = None
        self._peers: list[Peer] | None = None if launcher.is_launched() else []  # None until they have met
        self._reachable = True
        self._answered: dict[int, float] = {}  # when each peer is known to have advanced
        self._server: asyncio.Server | None = None
        self._warn_at = self._ask_at = 0.0
        self._has_verdict = False  # another worker has judged, and told this one to exit
        self.status: Status = lambda *_: None
        self.publish: Callable[[], None] | None = None  # uploads the status file, once it is written

    def __enter__(self) -> Self:
        self._observer, self._loop = Observer(), asyncio.new_event_loop()
        self._sentinel = _start_sentinel()
        self._watching = self._loop.create_task(self._watch())
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._thread.start()
        return self

    def _run(self) -> None:
        with contextlib.closing(self._loop), contextlib.suppress(asyncio.CancelledError):
            try:
                self._loop.run_until_complete(self._watching)
            finally:
                self._sentinel.kill()
                self._loop.run_until_complete(self._close())

    async def _close(self) -> None:
        if self._server:
            self._server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._peers and self._cluster and error and self._cluster.is_peer_loss(error):
            asyncio.run_coroutine_threadsafe(self._look_for_frozen(), self._loop).result()
        self._loop.call_soon_threadsafe(self._watching.cancel)
        self._thread.join()
        self._sentinel.communicate()

    def meet(self, cluster: Cluster) -> None:
        """Exchanges addresses with the other watchdogs.

        All workers call it together, and again after an elastic resize.
        """
        self._cluster, self._peers = cluster, None
        if cluster.size == 1:
            self._peers = []
            return
        asyncio.run_coroutine_threadsafe(self._listen(*peers.meet(cluster)), self._loop).result()
        cluster.gather(None)  # all listen now
        asyncio.run_coroutine_threadsafe(self._try_the_network(), self._loop)

    async def _listen(self, listener: socket.socket, everyone: list[Peer]) -> None:
        if self._server:
            self._server.close()
        self._server = await peers.serve(listener, everyone[self._rank].key, self._answer)
        self._peers, self._answered = everyone, dict.fromkeys(range(len(everyone)), time.monotonic())

    async def _try_the_network(self) -> None:
        """Tests that a watchdog on another host can be reached.

        Behind a firewall, every other host would seem frozen.
        """
        everyone = self._peers or []
        others = [
            peer for peer in everyone[self._rank :] + everyone if peer.addresses != everyone[self._rank].addresses
        ]
        if not others:
            return
        for _ in range(3):
            self._reachable = not isinstance((await peers.ask(others[:1], {}))[0], str)
            if self._reachable:
                return
        if self._rank == 0:
            note(f"The watchdog cannot reach {others[0].host}, so a stall there may only earn a warning.")

    @property
    def _rank(self) -> int:
        return self._cluster.rank if self._cluster else launcher.rank()

    def _report(self) -> Report:
        kind, words = self._observer.activity
        return Report(
            rank=self._rank,
            host=socket.gethostname(),
            idle=self._observer.idle,
            kind=kind,
            words=words,
            is_asked_to_stop=self._is_asked_to_stop,
            stack=self._observer.stack(),
        )

    def _answer(self, message: Message) -> Message:
        if "exit_code" in message:
            self._has_verdict = True
            self._loop.call_later(0.1, self._exit, message["exit_code"])
        self._is_asked_to_stop |= bool(message.get("stop"))
        return self._report()._asdict()

    async def _watch(self) -> None:
        rounds: asyncio.Task[None] | None = None
        while True:
            # The sentinel waits longer if other workers can judge, since their message says where everyone is.
            self._feed_sentinel(self._rules.seconds + (0 if self._rules.is_elastic or self._peers == [] else 15))
            slept_at = time.monotonic()
            await asyncio.sleep(_TICK)
            if time.monotonic() - slept_at > 10 * _TICK:  # the job was suspended, or a library has held Python's lock
                self._observer.reset_idle()
            self._is_asked_to_stop |= bool(self._stop and self._stop.has_arrived)
            if self._observer.idle < _TICK:
                self._is_asked_to_stop = False  # the training thread handles it, and it may have been a fork's signal
                continue
            self._observer.look()
            idle = self._observer.idle
            if idle < min(self._rules.seconds / 2, 5 if self._is_asked_to_stop else 60):
                self._warn_at = 0
            elif time.monotonic() >= self._ask_at and (rounds is None or rounds.done()):
                self._ask_at = time.monotonic() + (1 if self._is_asked_to_stop else min(idle / 10, 10))
                rounds = asyncio.create_task(self._round())

    def _feed_sentinel(self, seconds: float) -> None:
        """Tells the sentinel process that this worker is alive, and to kill it after `seconds` of silence."""
        status = self.status("failed", EXIT_CODE, "") if self._rank == 0 and not self._rules.is_elastic else None
        orders = {
            "name": f"Worker {self._rank} on {socket.gethostname()}",
            "outcome": _OUTCOMES["drop" if self._rules.is_elastic else "end"],
            "seconds": seconds,
            "if_stopped": 30 if self._rules.is_elastic else seconds,  # by then the others have long gone on without it
            "after_a_signal": 20,
            "status": status and {"path": str(status[0].absolute()), "content": status[1]},
        }
        assert self._sentinel.stdin
        with contextlib.suppress(OSError):
            os.write(self._sentinel.stdin.fileno(), json.dumps(orders).encode() + b"\n")

    async def _is_judge(self) -> bool:
        """Returns whether no watchdog of a lower rank answers, so that this one must judge the job."""
        lower, begin = (self._peers or [])[: self._rank], 0
        while begin < len(lower):  # rank 0 usually answers, so ask in growing groups
            end = 8 * begin + 1
            answers = await peers.ask(lower[begin:end], {"stop": self._is_asked_to_stop})
            begin = end
            if not all(isinstance(answer, str) for answer in answers):
                return False
        return True

    async def _reports(self) -> list[Report]:
        others = [peer for peer in self._peers or () if peer.rank != self._rank]
        reports = []
        for peer, answer in zip(others, await peers.ask(others, {}), strict=True):
            if isinstance(answer, str):
                kind = answer if self._reachable or "127.0.0.1" in peer.addresses else "unknown"
                idle = time.monotonic() - self._answered.get(peer.rank, 0)
                reports.append(Report(peer.rank, peer.host, idle, kind, _ABSENT[kind]))
            else:
                reports.append(Report(**answer))
                self._answered[peer.rank] = time.monotonic() - reports[-1].idle
        own = self._report()
        if self._peers is None and own.kind == "waiting":  # they may be in their own code, which nobody watches
            kind = "patient" if self._rules.is_elastic else "users"
            own = own._replace(kind=kind, words="waiting for the other workers to start")
        return sorted([own, *reports])

    async def _round(self) -> None:
        if not await self._is_judge():
            return
        reports = await self._reports()
        if found := verdict.judge(reports, self._rules):
            await self._act(found, reports)

    async def _look_for_frozen(self) -> None:
        """Finds and reports a frozen worker after a collective has failed, since Gloo cannot say which one it gave up
        on.
        """
        deadline = time.monotonic() + 3 * peers.PATIENCE
        while not await self._is_judge():
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(0.1)
        reports = await self._reports()
        frozen = [report for report in reports if report.kind == "silent"]
        if frozen and not any(report.kind == "gone" for report in reports):
            await self._act(Verdict("end", frozen, self._observer.idle), reports)

    async def _act(self, found: Verdict, reports: list[Report]) -> None:
        if self._has_verdict:
            return await asyncio.sleep(peers.PATIENCE)  # this process exits meanwhile
        cause = verdict.cause(found)
        if found.action == "warn":
            if found.idle >= self._warn_at and (self._peers is not None or launcher.local_rank() == 0):
                self._warn_at = 2 * found.idle
                hint = " With --stall-timeout given, it would end." if found.culprits[0].kind == "users" else ""
                note(f"{cause} The job waits.{hint}")
            return
        code = Stopped.exit_code if found.is_stop else EXIT_CODE
        advice = "" if found.is_stop else " If it is merely slow, raise --stall-timeout."
        message = f"{cause} {_OUTCOMES[found.action]}{advice}"
        _with_timeout(lambda: say(f"{verdict.whereabouts(reports)}\nhvdtrain: error: {message}", sys.stderr))
        if found.action == "end":
            _with_timeout(lambda: self._write_status("stopped" if found.is_stop else "failed", code, message))
        ranks = {
            report.rank for report in (found.culprits if found.action == "drop" else reports) if report.kind != "silent"
        }
        await peers.ask([peer for peer in self._peers or () if peer.rank in ranks - {self._rank}], {"exit_code": code})
        if self._rank in ranks:
            self._exit(code)
        self._observer.reset_idle()

    def _write_status(self, state: str, code: int, message: str) -> None:
        if status := self.status(state, code, message):
            if self._rank == 0:  # a stall during indexing comes before the run's folder is made
                status[0].parent.mkdir(parents=True, exist_ok=True)
            files.write_text(status[0], json.dumps(status[1], indent=2) + "\n")
            if self.publish:
                self.publish()

    def _exit(self, code: int) -> NoReturn:
        self._feed_sentinel(10)  # in case the engine cannot even abort
        for child in psutil.Process().children(recursive=True):
            if child.pid != self._sentinel.pid:
                with contextlib.suppress(psutil.Error):
                    child.kill()
        if ending.cluster:
            ending.cluster.abort(code)
        os._exit(code)


@contextlib.contextmanager
def watching(cluster: Cluster, seconds: float | None) -> Iterator[None]:
    """Runs a watchdog around work that has no run folder, such as evaluation. All workers enter it together."""
    with Watchdog(seconds) as watchdog:
        watchdog.meet(cluster)
        yield


def _with_timeout(action: Callable[[], None]) -> None:
    """Runs an action in a thread and waits only a few seconds for it, since the disk or the pipe may be what
    is stuck.
    """

    def attempt() -> None:
        with contextlib.suppress(OSError):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(peers.PATIENCE)


def _start_sentinel() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-I", "-S", sentinel.__file__, str(os.getpid())]
    with signals_blocked():  # until it has its handlers
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert process.stdin
    os.set_blocking(process.stdin.fileno(), False)
    return process
