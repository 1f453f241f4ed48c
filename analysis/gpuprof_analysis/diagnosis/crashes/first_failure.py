"""Find the rank that failed first, among the endings of one attempt.

Time alone cannot tell. A rank closes its sockets before it writes its last word, so its peers' errors often
come first. Endings are therefore ranked by what they are, and by time only among equals.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuprof_analysis.diagnosis.crashes.endings import OWN_FAILURES, Ending, Way

# Two heartbeats, which also covers the usual difference between nodes' clocks.
TOGETHER_SECONDS = 2.5
# A killed rank may have lived this long after its last heartbeat.
_UNSEEN_LIFE_SECONDS = 1.375
_KNOCK_ON = (Way.LOST_PEER, Way.TIMED_OUT)


class Outcome(str, enum.Enum):
    RUNNING = "running"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    UNKNOWN = "unknown"


@dataclass
class Verdict:
    outcome: Outcome
    at: float
    """When the trouble began, or else when the last rank ended."""
    first: list[Ending] = field(default_factory=list)
    suspects: list[Ending] = field(default_factory=list)
    """Where none can be named, those of which one was first."""


def judge(endings: Sequence[Ending], *, sees_all: bool) -> Verdict:
    endings = sorted(endings, key=lambda each: each.at)
    troubles = _those(endings, *OWN_FAILURES, *_KNOCK_ON, Way.DOUBTFUL, Way.STOPPED)
    began_at = troubles[0].at if troubles else endings[-1].at
    # One that outlived the first sign of trouble was killed because of it.
    vanished = [each for each in _those(endings, Way.VANISHED) if each.at <= began_at]
    vanished = [each for each in vanished if each.at - vanished[0].at <= TOGETHER_SECONDS]
    if own := _own_failures(endings):
        return _judge_own([each for each in own if _is_alike(each, own[0])], vanished)
    if vanished:
        return _judge_vanished(vanished, endings, troubles, sees_all=sees_all)
    if _those(endings, Way.RUNNING) and not troubles:
        return Verdict(Outcome.RUNNING, began_at)
    if not troubles:
        is_known = len(_those(endings, Way.FINISHED)) == len(endings)
        return Verdict(Outcome.FINISHED if is_known else Outcome.UNKNOWN, began_at)
    return _judge_the_rest(endings, troubles, sees_all=sees_all)


def _those(endings: Sequence[Ending], *ways: Way) -> list[Ending]:
    return [each for each in endings if each.way in ways]


def _own_failures(endings: Sequence[Ending]) -> list[Ending]:
    """Those that did not come while the job was already being stopped."""
    others = _those(endings, Way.STOPPED, *_KNOCK_ON)
    own = _those(endings, *OWN_FAILURES)
    if others and others[0].way == Way.STOPPED:
        return [each for each in own if each.at <= others[0].at + TOGETHER_SECONDS]
    return own


def _is_alike(ending: Ending, first: Ending) -> bool:
    """Whether it is the same failure at the same moment, as when every rank checks the same loss."""

    def nature(each: Ending) -> object:
        return (
            each.way,
            each.signal,
            each.status,
            [(error.name, error.stack[:1]) for error in each.errors[:1]],
        )

    # Hardly any signal is the job's own check, and a library may abort because its peer has.
    is_repeatable = first.way != Way.FAULT or ending is first
    return is_repeatable and nature(ending) == nature(first) and ending.at - first.at <= TOGETHER_SECONDS


def _judge_own(own: list[Ending], vanished: list[Ending]) -> Verdict:
    """A launcher may kill a failed rank's peers, but a job may also make its own error of a peer's death."""
    lead = own[0].at - vanished[0].at if vanished else 0.0
    if not vanished or (lead <= _UNSEEN_LIFE_SECONDS and not own[0].prior_request):
        return Verdict(Outcome.CRASHED, own[0].at, own)
    if lead > TOGETHER_SECONDS and all(each.hears_sigterm for each in vanished):
        return Verdict(Outcome.CRASHED, vanished[-1].at, vanished)
    return Verdict(Outcome.CRASHED, vanished[-1].at, suspects=vanished + own)


def _judge_vanished(
    first: list[Ending], endings: Sequence[Ending], troubles: list[Ending], *, sees_all: bool
) -> Verdict:
    at, rest = first[-1].at, [each for each in endings if each not in first]
    is_deaf = not all(each.hears_sigterm for each in first)
    # Whoever killed them all may have done so for a rank that is out of sight, or for no rank at all. A lone
    # rank that cannot note SIGTERM may have been cancelled.
    if not rest and (len(endings) > 1 or not sees_all or is_deaf):
        return Verdict(Outcome.UNKNOWN, at, suspects=first)
    # A script may end with `os._exit(0)`, and a copy of a live history stops with no word too.
    if rest and not troubles and not any(map(_may_miss_peers, rest)):
        return Verdict(Outcome.UNKNOWN, at, suspects=first)
    if troubles and troubles[0].at - at <= TOGETHER_SECONDS:
        # A launcher may have killed them because a peer exited, or have sent a SIGTERM that they cannot note.
        if rivals := [each for each in troubles[:1] if each.way == Way.DOUBTFUL and each.status]:
            return Verdict(Outcome.CRASHED, at, suspects=rivals + first)
        if troubles[0].way == Way.STOPPED and troubles[0].signal and is_deaf:
            return Verdict(Outcome.UNKNOWN, at, suspects=first)
    return Verdict(Outcome.CRASHED, at, first)


def _may_miss_peers(ending: Ending) -> bool:
    return ending.way == Way.RUNNING or (
        ending.way != Way.FINISHED and ending.life.timeout_seconds < math.inf
    )


def _judge_the_rest(endings: Sequence[Ending], troubles: list[Ending], *, sees_all: bool) -> Verdict:
    """Judge an attempt in which no rank has plainly failed by itself."""
    at = troubles[0].at
    early = [each for each in troubles if each.at - at <= TOGETHER_SECONDS]
    if troubles[0].way == Way.STOPPED and (signalled := _singled_out(early, endings)):
        return Verdict(Outcome.CRASHED, at, signalled)
    if troubles[0].way == Way.STOPPED:
        return Verdict(Outcome.CANCELLED if sees_all else Outcome.UNKNOWN, at)
    if _those(early, Way.TIMED_OUT) and not _left_before(endings, at):
        return Verdict(Outcome.TIMED_OUT, at)
    leavers = _those(early, Way.DOUBTFUL) or _those(endings, Way.FINISHED)
    is_clear = sees_all and not _those(endings, Way.UNKNOWN)
    if is_clear and (
        len(leavers) == 1 or (leavers and len(leavers) < len(endings) and _are_finished(leavers))
    ):
        return Verdict(Outcome.CRASHED, at, leavers)
    return Verdict(Outcome.CRASHED, at, suspects=leavers)


def _singled_out(early: list[Ending], endings: Sequence[Ending]) -> list[Ending]:
    """The ranks that were told to stop while the job as a whole was not."""
    stopped, rest = _those(early, Way.STOPPED), [each for each in endings if each not in early]
    # A cancellation would have reached these too, long before they missed their peers.
    if _those(rest, *_KNOCK_ON) and not _those(early, *_KNOCK_ON):
        return stopped
    by_outsider = [each for each in stopped if each.outside_sender]
    hosts = {each.life.host for each in by_outsider}
    neighbours = [each for each in endings if each.life.host in hosts and each not in by_outsider]
    return by_outsider if neighbours and all(each.at > by_outsider[-1].at for each in neighbours) else []


def _left_before(endings: Sequence[Ending], at: float) -> bool:
    return any(each.at < at - TOGETHER_SECONDS for each in _those(endings, Way.FINISHED))


def _are_finished(endings: list[Ending]) -> bool:
    return all(each.way == Way.FINISHED for each in endings)
