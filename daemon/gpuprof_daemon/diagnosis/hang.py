"""Tell a hang from a pause, and find the rank that the others wait for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from gpuprof_daemon.diagnosis.result import LiveFinding
from gpuprof_daemon.diagnosis.state import Captured, RankState
from gpuprof_protos.ranks import name_ranks
from gpuprof_protos.units import format_seconds

_PATIENCE_SECONDS, _PATIENCE_STEPS = 10.0, 5
_BEFORE_FIRST_STEP_SECONDS = 20.0
# For a rank that runs Python but gets nowhere that we can see, and for one that is saving our trace.
_LONG_PATIENCE_SECONDS = 300.0
# Longer than a capture's stall is by default.
_UNSEEN_PATIENCE_SECONDS = 45.0
_SILENT_SECONDS = 2.5
_CONDITIONS = {
    "dead": "has died",
    "stopped": "is stopped, by a signal or a debugger",
    "gil": "is stuck in native code that holds the GIL",
    "silent": "is stopped, or stuck in native code that holds the GIL",
    "busy": "runs Python code but gets nowhere",
    "blocked": "is blocked",
    "missing": "never started, or has no agent",
}
_UNABLE = ("dead", "stopped", "gil", "silent")


def is_paused(rank: RankState) -> bool:
    return rank.step_age > max(3.0, 3 * rank.about.step_seconds)


def find_hang(
    ranks: Sequence[RankState], captured: Captured, patience: float | None
) -> tuple[LiveFinding | None, str]:
    """A finding, or why a pause is not one. `patience` replaces the usual wait."""
    paused = (
        [rank for rank in ranks if rank.step_age > patience] if patience else list(filter(is_paused, ranks))
    )
    live = [rank for rank in paused if not rank.is_dead]
    if not live:
        return None, ""
    since = f"no step has ended for {format_seconds(round(min(rank.step_age for rank in live)))}"
    if len(paused) < len(ranks):
        since += f" on {name_ranks(rank.rank for rank in live)}"
    longest = max(rank.step_age for rank in live)
    if longest < _LONG_PATIENCE_SECONDS and any(rank.about.state == "saving" for rank in live):
        return None, f"{since}, while a capture is being saved"
    coupled = any(rank.about.has_process_group for rank in ranks)
    if not coupled and ranks[0].about.last_step_at:  # One replica's work is no excuse for another.
        live = [rank for rank in live if _is_overdue(rank, captured, patience)] or live
    unable = [rank for rank in live if condition(rank) in _UNABLE]
    overdue = [
        rank
        for rank in unable
        if rank.age(rank.report.heartbeat_at) > _patience(rank, captured, patience) - 1
    ]
    if not overdue and not all(_is_overdue(rank, captured, patience) for rank in live):
        working = [
            rank.rank for rank in live if _idle_for(rank) < rank.step_age - 3 or condition(rank) == "busy"
        ]
        doing = f"work goes on in {name_ranks(working)}" if working else "it is too soon to call that a hang"
        return None, f"{since}, but {doing}"
    waiting = [rank for rank in live if _waits_in(rank) and rank not in unable]
    dead = [rank for rank in paused if rank.is_dead and (waiting or not rank.vitals.ended)]
    if not (waiting or unable or dead) and all(_may_be_idle(rank) for rank in live):
        return None, f"{since}; with no optimizer, it may only be waiting for work"
    finding = _explain(since, dead + unable or _absent(ranks, live, waiting), ranks, waiting)
    if not (finding.ranks or patience or _sees_all(ranks)) and longest < _UNSEEN_PATIENCE_SECONDS:
        return None, f"{since}, but a rank that is out of sight may be saving a capture or a checkpoint"
    return finding, ""


def _sees_all(ranks: Sequence[RankState]) -> bool:
    return len(ranks) >= ranks[0].about.world_size


def condition(rank: RankState) -> str:
    if rank.report.process in ("dead", "stopped"):
        return rank.report.process
    if rank.age(rank.report.heartbeat_at) > _SILENT_SECONDS:
        return "gil" if rank.report.process == "alive" else "silent"
    return "busy" if not (stall := rank.vitals.stall) or stall.moving else "blocked"


def _patience(rank: RankState, captured: Captured, given: float | None) -> float:
    """A pause like one that the job has come back from before is no hang."""
    if not rank.about.step_seconds:
        return given or _BEFORE_FIRST_STEP_SECONDS
    pause = 0 if rank.report.process == "stopped" else captured.longest_other_pause(rank)
    usual = min(1.5 * pause, _LONG_PATIENCE_SECONDS)
    return given or max(_PATIENCE_SECONDS, _PATIENCE_STEPS * rank.about.step_seconds, usual)


def _idle_for(rank: RankState) -> float:
    stall = rank.vitals.stall
    return min(rank.step_age, rank.age(stall.progress_at)) if stall else rank.step_age


def _is_overdue(rank: RankState, captured: Captured, given: float | None) -> bool:
    if given:
        return _idle_for(rank) > min(given, rank.step_age - 3)
    if condition(rank) == "busy":
        return _idle_for(rank) > max(_LONG_PATIENCE_SECONDS, _patience(rank, captured, None))
    return _idle_for(rank) > _patience(rank, captured, None)


def _may_be_idle(rank: RankState) -> bool:
    return bool(rank.about.last_step_at) and rank.vitals.phases_on and not rank.vitals.work


def _waits_in(rank: RankState) -> str:
    for group in rank.vitals.groups:
        if group.waiting_in:
            name = "the default process group" if group.name == "0" else f"process group {group.name}"
            return f"{group.waiting_in} #{group.waiting_number} of {name}"
    stack = rank.vitals.stall.stack if rank.vitals.stall else []
    # The flight recorder has no entries for these.
    for function, name in (("init_process_group", "init_process_group"), ("recv", "recv"), ("send", "send")):
        if any(frame.startswith(f"{function} (") and "distributed_c10d" in frame for frame in stack):
            return name
    return ""


def _absent(ranks: Sequence[RankState], live: list[RankState], waiting: list[RankState]) -> list[RankState]:
    if not waiting:
        return _odd_ones(live, _step, _stack) or live
    awaited: dict[str, int] = {}
    for group in (group for rank in waiting for group in rank.vitals.groups if group.waiting_in):
        awaited[group.name] = max(group.waiting_number, awaited.get(group.name, 0))
    waiters = {rank.rank for rank in waiting}
    absent = [
        rank
        for rank in ranks
        if any(
            group.name in awaited and (group.queued or 0) < awaited[group.name]
            for group in rank.vitals.groups
        )
    ]
    # A rank that is absent because it waits elsewhere is a victim too, unless all wait for each other.
    free = [rank for rank in absent if rank.rank not in waiters]
    # A GPU's host runs ahead, so steps differ anyway. But not with the same collectives queued.
    queued = {
        tuple((group.name, group.queued) for group in rank.vitals.groups if group.waiting_in)
        for rank in waiting
    }
    traits = (_waits_in, _step) if _sees_all(ranks) and len(queued) == 1 else (_waits_in,)
    return free or [rank for rank in live if rank.rank not in waiters] or _odd_ones(waiting, *traits)


def _step(rank: RankState) -> int:
    return rank.about.step


def _odd_ones(ranks: list[RankState], *traits: Callable[[RankState], object]) -> list[RankState]:
    """The minority, by the first thing in which ranks differ."""
    for trait in traits:
        counts = Counter(map(trait, ranks))
        ((usual, count),) = counts.most_common(1)
        if count < len(ranks):
            tied = sum(other == count for other in counts.values()) > 1
            return [rank for rank in ranks if tied or trait(rank) != usual]
    return []


def _stack(rank: RankState) -> tuple[str, ...]:
    return tuple(rank.vitals.stall.stack) if rank.vitals.stall else ()


def _never_started(ranks: Sequence[RankState]) -> list[int]:
    """Only if every node has been heard from: otherwise they may just be out of sight."""
    local_sizes = {rank.about.host: rank.report.local_size for rank in ranks}
    world_size = ranks[0].about.world_size
    if sum(local_sizes.values()) < world_size or world_size > 2**20:
        return []
    return sorted(set(range(world_size)) - {rank.rank for rank in ranks})


def _explain(
    since: str, culprits: list[RankState], ranks: Sequence[RankState], waiting: list[RankState]
) -> LiveFinding:
    numbers = sorted(rank.rank for rank in culprits)
    places = defaultdict(list)
    for rank in waiting:
        places[_waits_in(rank)].append(rank.rank)
    finding = LiveFinding(
        "hang", numbers, "unknown", since, [], since_step=min(rank.about.step for rank in ranks) + 1
    )
    finding.evidence = [f"{name_ranks(those)}: waiting in {place}" for place, those in places.items()][:6]
    finding.collective = max(places, key=lambda place: len(places[place]), default=None)
    if not culprits and (missing := _never_started(ranks)):
        finding.ranks, finding.condition = missing, "missing"
        finding.summary += f": {name_ranks(missing)} {_CONDITIONS['missing']}"
    elif not culprits:
        everyone = "every rank" if _sees_all(ranks) else "every rank that was found"
        finding.cause, finding.stack = "communication", list(_stack(waiting[0]))
        finding.summary += f": {everyone} waits in {finding.collective}"
    else:
        _blame(finding, culprits, waiting)
    return finding


def _blame(finding: LiveFinding, culprits: list[RankState], waiting: list[RankState]) -> None:
    first = culprits[0]
    finding.condition = condition(first)
    alike = name_ranks(rank.rank for rank in culprits if condition(rank) == finding.condition)
    each = f"each of {alike}" if alike.startswith("ranks") else alike
    if first in waiting:
        finding.cause = "communication"
        finding.summary += f": {each} is out of step with the others, as after a skipped collective"
    else:
        absent = " did not arrive, and" if waiting else ""
        finding.summary += f": {each}{absent} {_CONDITIONS[finding.condition]}"
    if finding.condition not in _UNABLE:  # Otherwise the stack in the page is out of date.
        finding.stack = list(_stack(first))
        if any("torch/utils/data/" in frame for frame in finding.stack):
            finding.cause = "input"
    finding.evidence += [
        f"rank {rank.rank} (pid {rank.about.pid} on {rank.about.host}) "
        + (f"completed step {rank.about.step}" if rank.about.last_step_at else "has completed no step")
        + ("" if condition(rank) == finding.condition else f", and {_CONDITIONS[condition(rank)]}")
        for rank in culprits[:4]
    ]
