"""Decides from the workers' reports whether a job has stalled, who is to blame, and what to do. It has no effects."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

DEFAULT_SECONDS = 1800.0
# After a stop signal, a worker that is plainly stuck gets less time than one whose pass may just be slow.
_STUCK_STOP_SECONDS, _SLOW_STOP_SECONDS = 15.0, 120.0
_MOST_NAMED = 8


class Report(NamedTuple):
    """One worker's state as its watchdog sees it: how long it has been idle, and what it is doing."""

    rank: int
    host: str
    idle: float  # seconds since it last advanced
    # A heartbeat.Kind, or else "silent" (no answer), "gone" (port closed) or "unknown" (never reachable).
    kind: str
    words: str
    is_asked_to_stop: bool = False
    stack: str = ""

    @property
    def name(self) -> str:
        return f"worker {self.rank} on {self.host}"


class Rules(NamedTuple):
    """The stall timeout, and what it applies to."""

    seconds: float
    is_strict: bool  # time in the user's own code counts too
    is_elastic: bool = False


class Verdict(NamedTuple):
    """What to do about a stalled job: print a warning, drop the culprits from an elastic job, or end the job."""

    action: Literal["warn", "drop", "end"]
    culprits: list[Report]
    idle: float
    is_stop: bool = False


def judge(reports: Sequence[Report], rules: Rules) -> Verdict | None:
    """Returns the verdict on a job from all its workers' reports, or None while any worker has made progress
    recently.
    """
    idle, is_stop = min(report.idle for report in reports), any(report.is_asked_to_stop for report in reports)

    def those(*kinds: str) -> list[Report]:
        return [report for report in reports if report.kind in kinds]

    frozen, blocked = those("silent"), those("loading")
    excused = those("patient", "unknown") if rules.is_strict else those("patient", "unknown", "users")
    busy = those("computing", "working", "users")
    # A worker that waits in a GPU collective for another's callback seems to compute, so `busy` comes last.
    culprits = frozen or blocked or excused or busy
    if is_stop and not (those("users") and not (frozen or blocked)):
        is_plain = frozen or blocked or not busy
        if idle >= min(rules.seconds, _STUCK_STOP_SECONDS if is_plain else _SLOW_STOP_SECONDS):
            return Verdict("end", culprits, idle, is_stop)
    if idle < rules.seconds:
        return None
    if culprits is excused:
        return Verdict("warn", culprits, idle)
    lost = those("silent", "gone")
    if rules.is_elastic and lost and (excused or idle < 2 * rules.seconds + 60):
        return Verdict("warn", lost, idle)  # its sentinel ends it, and the others regroup once the engine has noticed
    can_go_on = rules.is_elastic and not frozen and 0 < len(culprits) < len(reports)
    return Verdict("drop" if can_go_on else "end", culprits, idle, is_stop)


def cause(verdict: Verdict) -> str:
    named = [f"{report.name} is {report.words}" for report in verdict.culprits[:_MOST_NAMED]]
    if len(verdict.culprits) > _MOST_NAMED:
        named.append(f"so are {len(verdict.culprits) - _MOST_NAMED:,} more")
    who = "; ".join(named) or "all workers wait for each other, as in unlike collectives or on a failed network"
    return f"Nothing has advanced for {verdict.idle:,.0f} s: {who}."


def whereabouts(reports: Sequence[Report]) -> str:
    """Describes what each worker is doing, with its stack. Workers that are at the same place are listed together."""
    places: dict[tuple[str, str], list[Report]] = {}
    for report in reports:
        places.setdefault((report.words, report.stack), []).append(report)
    lines = []
    for (words, stack), alike in places.items():
        ranks = ", ".join(str(report.rank) for report in alike[:_MOST_NAMED])
        if len(alike) > _MOST_NAMED:
            ranks += ", ..."
        who = f"{len(alike):,} workers ({ranks}) are" if len(alike) > 1 else f"{alike[0].name} is"
        lines.append(f"{who} {words}:" if stack else f"{who} {words}")
        lines += stack.splitlines()
    return "\n".join(lines)
