"""Tell a hang from a pause, and describe it."""

from collections.abc import Sequence

from gpuprof_analysis.diagnosis.hangs.engine import Blame, Kind, find_blame
from gpuprof_analysis.diagnosis.hangs.explanation import CONDITIONS, explain
from gpuprof_daemon.diagnosis.result import LiveFinding
from gpuprof_daemon.diagnosis.stack_groups import StackGroup
from gpuprof_daemon.diagnosis.standstill import UNABLE, condition, is_in_loader, position_of
from gpuprof_daemon.diagnosis.state import Captured, RankState
from gpuprof_protos.formats.numbering import FROM_ATTACH
from gpuprof_protos.text.frames import innermost_own
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

# Longer than most checkpoints' silences, and than any one slow step.
_PATIENCE_SECONDS, _PATIENCE_STEPS = 10.0, 5
# Loading a model and starting loader workers are silent for longer.
_BEFORE_FIRST_STEP_SECONDS = 20.0
# For a rank that runs Python but gets nowhere that we can see, and for one that is saving our trace.
_LONG_PATIENCE_SECONDS = 300.0
# Longer than a capture's stall is by default.
_UNSEEN_PATIENCE_SECONDS = 45.0
# A collective's timeout ends the job, and the evidence with it. The rest is time to save the stacks.
_SHARE_OF_TIMEOUT = 2 / 3
# So that a finding fits on one screen.
_MOST_CULPRITS_DESCRIBED = 4


def is_paused(rank: RankState) -> bool:
    return rank.step_age > max(3.0, 3 * rank.about.step_seconds, 1.5 * rank.queued_seconds)


def find_hang(
    found: Sequence[RankState], captured: Captured, patience: float | None
) -> tuple[LiveFinding | None, str]:
    """A finding, or why a pause is not one. `patience` replaces the usual wait."""
    ranks = [rank for rank in found if rank.has_signals("step_times", "collectives", "hangs")]
    paused = (
        [rank for rank in ranks if rank.step_age > patience] if patience else list(filter(is_paused, ranks))
    )
    live = [rank for rank in paused if not rank.is_dead]
    if not live:
        return None, ""
    quiet = format_seconds(round(min(rank.step_age for rank in live)))
    is_from_before = all(map(_is_still_since_attach, live))
    since = (
        f"no step has ended in the {quiet} since the attach"
        if is_from_before
        else f"no step has ended for {quiet}"
    )
    if len(paused) < len(ranks):
        since += f" on {name_ranks(rank.rank for rank in live)}"
    longest = max(rank.step_age for rank in live)
    if longest < _LONG_PATIENCE_SECONDS and any(rank.about.state == "saving" for rank in live):
        return None, f"{since}, while a capture is being saved"
    coupled = any(rank.about.has_process_group for rank in ranks)
    limit = _longest_patience(live)
    if not coupled and ranks[0].about.last_step_at:  # One replica's work is no excuse for another.
        live = [rank for rank in live if _is_overdue(rank, captured, patience, limit)] or live
    unable = [rank for rank in live if condition(rank) in UNABLE]
    overdue = [
        rank
        for rank in unable
        if rank.age(rank.report.heartbeat_at) > _patience(rank, captured, patience, limit) - 1
    ]
    if not overdue and not all(_is_overdue(rank, captured, patience, limit) for rank in live):
        working = [
            rank.rank for rank in live if _idle_for(rank) < rank.step_age - 3 or condition(rank) == "busy"
        ]
        doing = f"work goes on in {name_ranks(working)}" if working else "it is too soon to call that a hang"
        return None, f"{since}, but {doing}"
    sees_all, at_rest = len(ranks) >= ranks[0].about.world_size, set(paused)
    blame = find_blame([position_of(rank, is_paused=rank in at_rest) for rank in ranks], sees_all=sees_all)
    is_held_up = blame.waiting or unable or any(each.condition in UNABLE for each in blame.culprits)
    if not is_held_up and all(map(_may_be_idle, live)):
        return None, f"{since}; with no optimizer, it may only be waiting for work"
    finding = _explain(since, blame, ranks, _never_started(found), sees_all=sees_all)
    if is_from_before:
        finding.since_step = None
    if not (finding.ranks or patience or sees_all) and longest < _UNSEEN_PATIENCE_SECONDS:
        return None, f"{since}, but a rank that is out of sight may be saving a capture or a checkpoint"
    return finding, ""


def needs_stacks(finding: LiveFinding) -> bool:
    """Whether the culprit's page lacks the stack that explains the hang: its own, or its loader worker's."""
    return finding.condition in ("gil", "stopped", "silent") or _waits_for_worker(finding)


def add_stacks(finding: LiveFinding, stacks: StackGroup) -> None:
    """Complete the finding with what the culprit's node has read."""
    if not _waits_for_worker(finding):
        finding.stack = [frame for thread in stacks.threads[:1] for frame in thread.frames]
        finding.location = innermost_own(finding.stack)
        finding.evidence += [f"no stack: {stacks.error}"] if stacks.error else []
    elif worker := next((thread for thread in stacks.threads if thread.is_worker), None):
        unread = f", whose stack cannot be read: {worker.error}" if worker.error else ""
        finding.evidence.append(f"it waits for its {worker.name}{unread}")
        finding.worker_stack = worker.frames
        finding.location = innermost_own(worker.frames) or finding.location
    else:
        finding.evidence.append("it waits for a DataLoader worker, but its agent does not say which")


def _waits_for_worker(finding: LiveFinding) -> bool:
    return (
        finding.kind == "hang"
        and finding.cause == "input"
        and any(frame.startswith("_try_get_data (") for frame in finding.stack)
    )


def _longest_patience(ranks: Sequence[RankState]) -> float:
    timeouts = (group.timeout_seconds for rank in ranks for group in rank.vitals.groups)
    return min([_LONG_PATIENCE_SECONDS, *(_SHARE_OF_TIMEOUT * each for each in timeouts if each > 0)])


def _patience(rank: RankState, captured: Captured, given: float | None, limit: float) -> float:
    """How long it may go without progress. A pause like one that it has come back from is no hang."""
    if not rank.about.step_seconds:
        return given or _BEFORE_FIRST_STEP_SECONDS
    pause = 0 if rank.report.process == "stopped" else captured.longest_other_pause(rank)
    usual = max(min(1.5 * pause, limit), 2 * rank.queued_seconds)
    return given or max(_PATIENCE_SECONDS, _PATIENCE_STEPS * rank.about.step_seconds, usual)


def _idle_for(rank: RankState) -> float:
    stall = rank.vitals.stall
    return min(rank.step_age, rank.age(stall.progress_at)) if stall else rank.step_age


def _is_overdue(rank: RankState, captured: Captured, given: float | None, limit: float) -> bool:
    if given:
        return _idle_for(rank) > min(given, rank.step_age - 3)
    if condition(rank) == "busy":
        return _idle_for(rank) > max(limit, _patience(rank, captured, None, limit))
    return _idle_for(rank) > _patience(rank, captured, None, limit)


def _may_be_idle(rank: RankState) -> bool:
    serves = bool(rank.about.last_step_at) and rank.vitals.phases_on and not rank.vitals.work
    return serves or rank.vitals.lacks_steps


def _is_still_since_attach(rank: RankState) -> bool:
    return rank.about.numbering == FROM_ATTACH and not rank.about.last_step_at


def _never_started(ranks: Sequence[RankState]) -> list[int]:
    """The ranks with no page, if every node has been heard from. Otherwise they may be out of sight."""
    local_sizes = {rank.about.host: rank.report.local_size for rank in ranks}
    world_size = ranks[0].about.world_size
    if sum(local_sizes.values()) < world_size or world_size > 2**20:
        return []
    return sorted(set(range(world_size)) - {rank.rank for rank in ranks})


def _explain(
    since: str, blame: Blame, ranks: Sequence[RankState], missing: list[int], *, sees_all: bool
) -> LiveFinding:
    finding = LiveFinding(
        **vars(explain(blame, everyone="every rank" if sees_all else "every rank that was found"))
    )
    finding.since_step = min(rank.about.step for rank in ranks if not rank.is_dead) + 1
    if missing and not blame.culprits and blame.kind != Kind.MISMATCH:
        finding.ranks, finding.condition, finding.cause, finding.stack = missing, "missing", "unknown", []
        finding.summary = f"{name_ranks(missing)} {CONDITIONS['missing']}"
    finding.summary = f"{since}: {finding.summary}"
    by_number = {rank.rank: rank for rank in ranks}
    culprits = [by_number[each.rank] for each in blame.culprits[:_MOST_CULPRITS_DESCRIBED]]
    finding.evidence += map(_describe, culprits)
    if culprits and finding.stack and blame.kind == Kind.HELD_UP and is_in_loader(culprits[0]):
        finding.cause = "input"
    if finding.condition == "dead":  # It has no stack to show. The kernel logs a process that it kills.
        about = culprits[0].about
        finding.advice = (
            f"dmesg -T | grep -w {about.pid}  # on {about.host}, and read the end of rank {about.rank}'s log"
        )
    return finding


def _describe(rank: RankState) -> str:
    progress = f"completed step {rank.about.step}" if rank.about.last_step_at else "has completed no step"
    progress += " since the attach" * (rank.about.numbering == FROM_ATTACH)
    if rank.is_dead and not rank.vitals.ended:  # Only its page's copy is left, which is a heartbeat old.
        progress = f"was last seen at step {rank.about.step}, and may have gone on for about a second"
    return f"rank {rank.rank} (pid {rank.about.pid} on {rank.about.host}) {progress}"
