"""Turn what a live rank publishes into its position for the hang engine."""

from gpuprof_analysis.diagnosis.hangs.engine import NATIVE_WAIT
from gpuprof_analysis.diagnosis.hangs.positions import Position, State, Wait
from gpuprof_daemon.diagnosis.state import RankState
from gpuprof_protos.text.frames import innermost_own

UNABLE = ("dead", "stopped", "gil", "silent")
# Two heartbeats have been missed.
_SILENT_SECONDS = 2.5
# A rank that was last seen waiting for others is not blamed because a crowded host held it up for a moment.
_SILENT_WHILE_WAITING_SECONDS = 10.0


def position_of(rank: RankState, *, is_paused: bool) -> Position:
    position = Position(rank.rank, State.UNKNOWN, condition(rank), rank.vitals.groups)
    position.on_gpu, position.step = rank.on_gpu, rank.about.step
    if is_paused:
        position.state, position.call = _state(rank), _call(rank)
    # Without a heartbeat, the stack in the page is out of date.
    if (stall := rank.vitals.stall) and position.condition not in UNABLE:
        position.stack, position.location = stall.stack, innermost_own([stall.own_frame, *stall.stack])
    return position


def condition(rank: RankState) -> str:
    if rank.report.process in ("dead", "stopped"):
        return rank.report.process
    if rank.age(rank.report.heartbeat_at) > (
        _SILENT_WHILE_WAITING_SECONDS if _call(rank) else _SILENT_SECONDS
    ):
        return "gil" if rank.report.process == "alive" else "silent"
    return "busy" if not (stall := rank.vitals.stall) or stall.moving else "blocked"


def is_in_loader(rank: RankState) -> bool:
    return any("torch/utils/data/" in frame for frame in _stack(rank))


def _stack(rank: RankState) -> list[str]:
    return rank.vitals.stall.stack if rank.vitals.stall else []


def _state(rank: RankState) -> State:
    if rank.is_dead and rank.vitals.ended:
        return State.ENDED
    if condition(rank) in UNABLE and not _may_wait_silently(rank):
        return State.UNABLE
    return State.UNCLEAR if _may_wait_unseen(rank) else State.STILL


def _call(rank: RankState) -> Wait | None:
    if not (stall := rank.vitals.stall):
        return None
    if calls := [frame.partition(" (")[0] for frame in stall.stack if "distributed_c10d" in frame]:
        return Wait(calls[-1], peer=stall.peer)
    waits = stall.in_native_wait and rank.about.has_process_group and not is_in_loader(rank)
    return Wait(NATIVE_WAIT) if waits else None


def _may_wait_silently(rank: RankState) -> bool:
    """Whether a rank with no heartbeat may only be waiting.

    Some launchers of kernels keep the GIL while the GPU's queue is full.
    """
    return rank.on_gpu and rank.about.has_process_group and condition(rank) in ("gil", "silent")


def _may_wait_unseen(rank: RankState) -> bool:
    if not rank.about.has_process_group or rank.report.communicators_json:
        return False
    if not rank.on_gpu:  # DDP waits inside the backward pass, and older releases record nothing of gloo's.
        is_recorded = any(group.queued for group in rank.vitals.groups)
        return not is_recorded and any(each.startswith("_engine_run_backward ") for each in _stack(rank)[:1])
    if _may_wait_silently(rank):
        return True
    return not (stall := rank.vitals.stall) or not (
        stall.sees_collectives or stall.moving or is_in_loader(rank)
    )
