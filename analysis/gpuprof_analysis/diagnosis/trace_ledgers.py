"""Make the engine's ledgers from the summaries of one recording."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuprof_analysis.diagnosis.comparison import Recording
from gpuprof_analysis.diagnosis.speed.ledger import COLUMNS, Ledger
from gpuprof_analysis.diagnosis.speed.noise import SCHEDULER_SECONDS
from gpuprof_analysis.model.operations import POINT_TO_POINT
from gpuprof_analysis.model.rank_summary import RankSummary
from gpuprof_analysis.model.summary import GPU, Breakdown, Step
from gpuprof_protos.formats.ledger import COMPILE
from gpuprof_protos.formats.vitals import FORWARD, GC, INPUT, OTHER, WAIT

# Ranks without GPUs share their cores, and a trace does not say how long each lacked one. Healthy ranks on
# shared cores were seen to differ by this much.
_CPU_DOUBT_SHARE = 0.1
# Profilers start at different moments, and the first step absorbs the difference. It can be spared from here.
_STEPS_TO_SPARE_ONE = 3


def groups_of(recording: Recording) -> list[list[int]]:
    """The members in sets that are judged together. One that ran with no other is a set by itself."""
    together = _sets_that_ran_together(recording)
    grouped = {member for group in together for member in group}
    alone = (
        member for member, each in enumerate(recording.summaries) if member not in grouped and each.step_us
    )
    return together + [[member] for member in alone]


def _sets_that_ran_together(recording: Recording) -> list[list[int]]:
    """As one capture, on one host at once, or by their collectives."""
    summaries = recording.summaries
    members = [index for index, summary in enumerate(summaries) if summary.channels and summary.times]
    if len(members) > 1 and all(_ran_together(summaries[members[0]], summaries[each]) for each in members):
        return [members]
    matched = (
        [each for each in group if each in recording.waiting and each in members]
        for group in recording.clocks.groups()
    )
    return [group for group in matched if len(group) > 1]


def _ran_together(one: RankSummary, other: RankSummary) -> bool:
    if [step.step for step in one.figures.steps] != [step.step for step in other.figures.steps]:
        return False
    if one.capture_id and one.capture_id == other.capture_id:
        return bool(one.figures.steps)
    apart_us = abs(one.origin_ns - other.origin_ns) / 1000
    on_one_clock = one.figures.host is not None and one.figures.host == other.figures.host
    return on_one_clock and bool(one.origin_ns and one.times and apart_us < one.times.span_us / 2)


def ledgers_of(recording: Recording, members: list[int]) -> list[Ledger]:
    summaries = [recording.summaries[member] for member in members]
    shifts = _step_shifts(recording, members) if len(members) > 1 else {}
    ledgers = [
        _ledger(recording.rank(each), recording.summaries[each], shifts.get(each, 0)) for each in members
    ]
    if len(members) > 1 and len({recording.clocks.leaders[member] for member in members}) == 1:
        # They share collectives, and so a pace. In a few steps, where each one's steps end can hide that.
        paces = [float(ledger.times.sum(1).mean()) for ledger in ledgers]
        for ledger, pace in zip(ledgers, paces, strict=True):
            ledger.times[:, FORWARD] += statistics.median(paces) - pace
    _link_stages(summaries, ledgers)
    return ledgers


def judged_steps(summary: RankSummary) -> list[Step]:
    every = summary.figures.steps
    return every[len(every) >= _STEPS_TO_SPARE_ONE :]


def judged_on_the_gpu(summary: RankSummary) -> list[Step]:
    return summary.figures.steps[1:] if summary.cut_steps else judged_steps(summary)


def _step_shifts(recording: Recording, members: list[int]) -> dict[int, int]:
    """What to add to each member's step numbers to give those of the first."""
    shifts = {members[0]: 0}
    for match in recording.matches:
        steps = {
            part.member: part.collective.step for part in match.parts if part.collective.step is not None
        }
        if known := next((steps[member] + shifts[member] for member in steps if member in shifts), None):
            shifts = {member: known - step for member, step in steps.items()} | shifts
        if len(shifts) >= len(recording.summaries):
            break
    return shifts


def _ledger(rank: int, summary: RankSummary, shift: int) -> Ledger:
    steps = sorted({step.step: step for step in judged_steps(summary)}.items())
    # A custom all-reduce counts as compute, but is longest on the ranks that wait.
    custom_us = summary.per_step("custom_allreduce_us")
    rows = [
        _row(step.duration_us, step.breakdown, step.phases_us, custom_us, step.compile_us)
        for _, step in steps
    ]
    rows = rows or [_row(summary.step_us or 0, summary.times, summary.figures.phases_us, custom_us, 0)]
    numbers, nothing = np.array([number + shift for number, _ in steps] or [0]), np.zeros(len(rows))
    on_gpu = bool(summary.times and summary.times.basis == GPU)
    ledger = Ledger(
        rank, numbers, np.array(rows) / 1e6, nothing, nothing.copy(), nothing.astype(int), on_gpu=on_gpu
    )
    ledger.first_step = int(numbers[0]) - 1
    ledger.marks_forward = _marks_forward(summary.times, summary.figures.phases_us)
    if notes := summary.notes:
        sightings = [each._replace(step=each.step and each.step + shift) for each in notes.sightings]
        ledger.notes = replace(notes, sightings=sightings, upstream=None)
    if not on_gpu:
        ledger.doubt = max(_CPU_DOUBT_SHARE * (summary.step_us or 0) / 1e6, SCHEDULER_SECONDS)
    return ledger


def _marks_forward(times: Breakdown | None, phases_us: dict[str, float]) -> bool:
    """Whether the host's time outside all operators and passes is the job's own Python, and holds it up."""
    return times is not None and times.basis != GPU and "forward" in phases_us


def _row(
    step_us: float, times: Breakdown | None, phases_us: dict[str, float], custom_us: float, compile_us: float
) -> list[float]:
    """A step's microseconds. On a GPU, input and garbage collection count only while they leave it idle."""
    row, on_gpu = [0.0] * COLUMNS, times is not None and times.basis == GPU
    lost = times.idle_reasons_us if times and on_gpu else phases_us
    row[INPUT], row[GC] = lost.get("input", 0), lost.get("gc", 0)
    # A summary from the first release has only the custom all-reduce's total.
    exposed = times.exposed_comm_us + (times.exposed_bypass_us or custom_us) if times else 0
    # Waiting for gloo shows on the host, also beside a GPU.
    row[WAIT] = max(exposed * on_gpu, phases_us.get("communication", 0))
    row[COMPILE] = min(compile_us, max(0.0, step_us - sum(row)))
    if _marks_forward(times, phases_us):
        row[OTHER] = min(phases_us.get("untraced", 0), max(0.0, step_us - sum(row)))
    row[FORWARD] = max(0.0, step_us - sum(row))
    return row


def _link_stages(summaries: Sequence[RankSummary], ledgers: list[Ledger]) -> None:
    """If the ranks are a whole pipeline, give each the one before it and its microbatches.

    Traces name no peers. But a first stage sends before it receives, and the others pass data on in turn.
    """
    step, firsts, sends = ledgers[0].steps[0], [], []
    for summary in summaries:
        calls = [each for channel in summary.channels for each in channel.collectives if each.step == step]
        calls = sorted(
            (each for each in calls if each.operation in POINT_TO_POINT), key=lambda each: each.start_ns
        )
        sent = [each for each in calls if each.operation == "Send"]
        if not sent or summary.figures.world_size != len(summaries):
            return
        firsts.append((calls[0] is not sent[0], summary.origin_ns + sent[0].start_ns))
        sends.append(len(sent))
    order = sorted(range(len(ledgers)), key=firsts.__getitem__)
    replicas = sum(not receives_first for receives_first, _ in firsts)
    if not 0 < replicas < len(order) or len(order) % replicas:
        return
    stages = [sorted(order[start : start + replicas]) for start in range(0, len(order), replicas)]
    for number, stage in enumerate(stages):
        for replica, index in enumerate(stage):
            ledgers[index].model = f"stage {number}"
            ledgers[index].passes[:] = statistics.median_low(sends[each] for each in stages[0])
            ledgers[index].notes.upstream = ledgers[stages[number - 1][replica]].rank if number else None
