"""Put what the engines find into one answer for a live job."""

import itertools
import shlex
import statistics
from collections.abc import Iterable, Sequence

from gpuprof_analysis.diagnosis.live_memory.log import GPU
from gpuprof_analysis.diagnosis.speed.engine import account_for
from gpuprof_analysis.diagnosis.speed.ledger import Account, SpeedFinding
from gpuprof_analysis.diagnosis.speed.wording import a_step
from gpuprof_daemon.diagnosis import hang
from gpuprof_daemon.diagnosis.drift import lined_up
from gpuprof_daemon.diagnosis.gpu_health import add_gpu_health
from gpuprof_daemon.diagnosis.ledgers import ledger_of, ledgers_from_nccl
from gpuprof_daemon.diagnosis.memory import judge_memory, will_end_the_job
from gpuprof_daemon.diagnosis.result import (
    HEALTHY,
    PROBLEM,
    TOO_LITTLE_DATA,
    CapturePlan,
    Diagnosis,
    LiveFinding,
)
from gpuprof_daemon.diagnosis.state import Captured, RankState
from gpuprof_protos.grouping import group_by
from gpuprof_protos.text.ranks import format_ranks, name_ranks
from gpuprof_protos.v1.node_pb2 import RankVitals

_MOST_SUSPECTS_CAPTURED, _MOST_RANKS_CAPTURED = 3, 8
# A longer window would mostly end at its limit of stall or of memory.
_MOST_STEPS_CAPTURED, _GAPS_ASKED = 100, 3


def by_job(reports: Iterable[RankVitals]) -> dict[str, list[RankState]]:
    ranks = sorted(map(RankState, reports), key=lambda rank: (rank.about.job_id, rank.rank))
    return group_by(ranks, lambda rank: rank.about.job_id)


def diagnose(ranks: Sequence[RankState], patience: float | None = None) -> Diagnosis:
    about = ranks[0].about
    timed = [rank.about.step_seconds for rank in ranks if rank.about.step_seconds]
    step, step_seconds = max(rank.about.step for rank in ranks), statistics.median(timed) if timed else None
    result = Diagnosis(about.job_id, HEALTHY, len(ranks), about.world_size, step, step_seconds, [], [])
    if off := [rank.rank for rank in ranks if rank.about.error]:
        _note_too_little_data(result, f"the agent is off in {name_ranks(off)}")
    for signal in sorted({signal for rank in ranks for signal in rank.about.failed_signals}):
        lacking = name_ranks(rank.rank for rank in ranks if signal in rank.about.failed_signals)
        _note_too_little_data(
            result, f"the {signal} signal has failed in {lacking}; `gpuprof-ctl list` says why"
        )
    captured = Captured(ranks)
    if not all(rank.about.error for rank in ranks):
        hung, pause = hang.find_hang(ranks, captured, patience)
        if hung:
            result.findings.append(hung)
        else:
            if pause:  # An evaluation does not clear what was found before it.
                _note_too_little_data(result, pause)
            _judge_speed([rank for rank in ranks if not rank.is_dead], captured, result)
            judge_memory(ranks, captured, result)
    if len(ranks) < about.world_size and not any(each.condition == "missing" for each in result.findings):
        _note_too_little_data(
            result, f"only {len(ranks)} of {about.world_size} ranks were found; --hosts reaches other nodes"
        )
    add_gpu_health(ranks, result)
    result.findings.sort(
        key=lambda finding: (not will_end_the_job(finding), -(finding.seconds_per_step or 0))
    )
    for finding in reversed(result.findings):
        if finding.kind == "memory":
            finding.advice = _command_for_memory(about.job_id, finding)
        else:
            plan = _plan_for(finding, ranks)
            finding.advice = finding.advice or _next_command(about.job_id, finding, plan)
            result.capture_plan = plan or result.capture_plan
        result.verdict = PROBLEM
    return result


def ranks_to_capture(finding: LiveFinding) -> list[int]:
    peer = [] if finding.healthy_peer is None else [finding.healthy_peer]
    return sorted(finding.ranks[:_MOST_SUSPECTS_CAPTURED] + peer) or [0]


def _note_too_little_data(result: Diagnosis, note: str) -> None:
    """The first such note goes before all others, since it is the reason for the verdict."""
    result.notes.insert(len(result.notes) if result.verdict == TOO_LITTLE_DATA else 0, note)
    result.verdict = TOO_LITTLE_DATA


def _judge_speed(live: list[RankState], captured: Captured, result: Diagnosis) -> None:
    if not (ranks := [rank for rank in live if rank.has_signals("step_times")]):
        return
    coupled = all(rank.about.has_process_group for rank in ranks)
    account = account_for(lined_up([ledger_of(rank, captured) for rank in ranks]), coupled=coupled)
    by_nccl = ledgers_from_nccl(ranks, captured) if coupled else None
    if by_nccl and not any(finding.kind == "straggler" for finding in account.findings):
        _add_from_nccl(account_for(by_nccl, coupled=True), account)
    if (blind_spots := _blind_spots(ranks, sees_nccl=bool(by_nccl))) or account.needs_capture:
        result.capture_plan = CapturePlan(
            [rank.rank for rank in ranks], option="light" * ranks[0].on_gpu or None
        )
    for reason in blind_spots + account.unseen:
        _note_too_little_data(result, reason)
    if len(ranks) > 1 and not coupled:
        names = name_ranks(rank.rank for rank in ranks)
        result.notes.append(f"{names} do not wait for each other, so they are not compared with each other")
    if not all(rank.report.ledger_notes_json for rank in ranks):
        result.notes.append("its agent is an older one, which shows neither rare slow steps nor functions")
    result.notes += account.remarks
    result.findings += map(_as_live, account.findings)
    result.mean_step_seconds, result.pause_shares = account.mean_step_seconds, account.pause_shares


def _as_live(found: SpeedFinding) -> LiveFinding:
    """A live finding's advice is the command to run next, so a change to the job goes with its evidence."""
    finding = LiveFinding(**vars(found))
    if found.advice:
        finding.evidence, finding.advice = [*found.evidence, found.advice], ""
    return finding


def _add_from_nccl(by_nccl: Account, account: Account) -> None:
    """Add the stragglers that only the plugin's timing shows. It knows nothing of phases."""
    for finding in by_nccl.findings:
        if finding.kind == "straggler" and not finding.rotating:
            cost = a_step(finding.seconds_per_step or 0, by_nccl.mean_step_seconds or 1)
            finding.summary = (
                f"the others wait for {name_ranks(finding.ranks)} in NCCL, which costs up to {cost}"
            )
            finding.cause, finding.phase, finding.evidence = "unknown", None, finding.evidence[1:2]
            account.findings = [each for each in account.findings if each.kind != "slowdown"] + [finding]


def _blind_spots(ranks: list[RankState], *, sees_nccl: bool) -> list[str]:
    """What the ledgers cannot show, each with the way to see it."""
    if off := [rank.rank for rank in ranks if not rank.vitals.phases_on]:
        seen = "only hangs and slowdowns can be seen; `diagnose --capture` shows more"
        return [f"phases are off in {name_ranks(off)}, so {seen}"]
    vitals = ranks[0].vitals
    hidden = [
        rank.rank
        for rank in ranks
        if (rank.vitals.hides_waits or rank.vitals.steps_are_graphs) and rank.about.has_process_group
    ]
    if len(hidden) > 1 and not sees_nccl:
        where = (
            "inside a CUDA graph"
            if vitals.steps_are_graphs
            else "on the GPU"
            if ranks[0].on_gpu
            else "in compiled code"
        )
        way = (
            "`run --nccl timing` or `diagnose --capture`"
            if ranks[0].on_gpu and not vitals.nccl_is_too_old
            else "`diagnose --capture`"
        )
        return [f"{name_ranks(hidden)} wait {where}, out of sight of phases; {way} shows that"]
    if vitals.steps_are_graphs and not sees_nccl:
        return ["each step is one CUDA graph, which has no phases; `diagnose --capture` shows its kernels"]
    return []


def _plan_for(finding: LiveFinding, ranks: Sequence[RankState]) -> CapturePlan | None:
    # A window must be long enough to hold a slow step, which cannot be its first or its last.
    gaps = [later - earlier for earlier, later in itertools.pairwise(finding.slow_steps[-_GAPS_ASKED - 1 :])]
    steps = max(CapturePlan.steps, max(gaps, default=0) + 2)
    if finding.kind == "hang" or steps > _MOST_STEPS_CAPTURED:
        return None
    plan = CapturePlan(ranks_to_capture(finding), steps, "light" if ranks[0].on_gpu else None)
    # Any rank's turn may be the next, and a stage can be judged only within its whole pipeline.
    if (finding.rotating or finding.reason == "pipeline_stage") and len(ranks) <= _MOST_RANKS_CAPTURED:
        plan.ranks = [rank.rank for rank in ranks]
    if finding.phase in ("other", "gc"):
        plan.option = "stacks"
    elif finding.rotating and finding.kind != "spike" and not finding.reason:
        plan.option = "shapes"
    return plan


def _job_flag(job_id: str) -> str:
    return f"--job={shlex.quote(job_id)}" if job_id.startswith("-") else f"--job {shlex.quote(job_id)}"


def _command_for_memory(job_id: str, finding: LiveFinding) -> str:
    """A capture of allocations with their lines. What one step keeps shows best over just a few."""
    options = "--backend memory" if finding.cause == GPU else "--memory --stacks"
    return f"gpuprof-ctl capture {_job_flag(job_id)} --ranks {finding.ranks[0]} --steps 3 {options}"


def _next_command(job_id: str, finding: LiveFinding, plan: CapturePlan | None) -> str:
    job = _job_flag(job_id)
    if plan is None:
        return f"gpuprof-ctl {'stacks' if finding.kind == 'hang' else 'history'} {job}"
    option = f" --{plan.option}" if plan.option else ""
    return f"gpuprof-ctl capture {job} --ranks {format_ranks(plan.ranks)} --steps {plan.steps}{option}"
