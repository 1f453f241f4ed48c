"""Say what grew with a rise in a job's step time, and on which ranks."""

import statistics
from collections.abc import Collection, Sequence

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import Floats, Ledger, SpeedFinding, a_few
from gpuprof_analysis.diagnosis.speed.rises import Rise
from gpuprof_protos.formats.vitals import FORWARD, INPUT, OTHER, PHASES, WAIT, Span
from gpuprof_protos.text.ranks import name_ranks
from gpuprof_protos.text.units import format_seconds

# Ranks that wait for each other have the same step times, and a few of them show what grew.
_RANKS_ASKED = 16
# As many as a rise among uneven steps is priced by, and few enough to follow a ramp.
_STEPS_FOR_WORK = 64


def explain(
    rise: Rise, ledgers: Sequence[Ledger], subject: str, wasted: Collection[str | None]
) -> SpeedFinding:
    """A finding that says what grew. `wasted` has the phases in which all ranks are known to lose time."""
    few = a_few(ledgers, _RANKS_ASKED)
    if not (grown := _growth(rise, few)):
        finding = SpeedFinding(
            "slowdown", [], "unknown", _summary(rise, subject), [], "", rise.cost, since_step=rise.first_step
        )
        finding.evidence = ["no phases were measured both before and after"]
        return finding
    before, after = _of_most_ranks(grown)
    growth, surely = (after - before)[: len(PHASES)], _sure_growth(rise, few)
    # The phases of a span include its slow steps, so what the usual steps have shown comes first.
    is_wasted = np.array([name in wasted for name in PHASES])
    known, is_large = is_wasted & (growth > rise.cost / 2), growth >= min(rise.cost / 3, growth.max())
    phase = int(
        (growth * known if known.any() else np.where(is_large, np.median(surely, axis=0), -np.inf)).argmax()
    )
    if phase == WAIT and len(few) < len(ledgers):  # They may wait for one of the rest.
        grown = _growth(rise, ledgers)
    if not known.any() and (culprit := _ranks_behind(rise, grown, ledgers[0])):
        return culprit
    finding = _in_phase(rise, phase, before, after, few, subject)
    for other in np.flatnonzero(surely.min(0) > rise.cost / 4).tolist():
        if other != phase and is_wasted[other]:  # That has a finding of its own.
            finding.seconds_per_step = max(
                (finding.seconds_per_step or 0) - growth[other], growth[phase]
            ).item()
        elif other != phase:
            finding.evidence.insert(1, _grew(wording.phase_name(other, few[0]), before[other], after[other]))
    return finding


def explain_rest(
    rise: Rise, counted: float, ledgers: Sequence[Ledger], subject: str, wasted: Collection[str | None]
) -> SpeedFinding | None:
    """A finding for what all ranks lose alike, beyond the `counted` seconds that other findings explain."""
    few, rest = a_few(ledgers, _RANKS_ASKED), rise.cost - counted
    # It is the difference of two estimates, so it takes twice what a finding does.
    if not noise.costs_enough(rest / 2, rise.after) or not len(surely := _sure_growth(rise, few)):
        return None
    shared = surely.min(0) * [name not in wasted for name in PHASES]
    if shared.max() < rest / 3:
        return None
    before, after = _of_most_ranks(_growth(rise, few))
    finding = _in_phase(rise, int(shared.argmax()), before, after, few, subject)
    finding.summary += f"; other findings explain {format_seconds(counted)} of that"
    finding.seconds_per_step = rest
    return finding


def _summary(rise: Rise, subject: str) -> str:
    return f"{subject} is {wording.percent(rise.cost / rise.before)} slower: {rise}"


def _of_most_ranks(grown: dict[int, tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    before, after = np.median(list(grown.values()), axis=0)
    return before, after


def _in_phase(
    rise: Rise, phase: int, before: Floats, after: Floats, ledgers: Sequence[Ledger], subject: str
) -> SpeedFinding:
    finding = wording.new_finding("slowdown", [], phase, _summary(rise, subject), rise.cost)
    finding.since_step, finding.healthy_peer = rise.first_step, ledgers[0].rank
    finding.evidence = [_grew(wording.phase_name(phase, ledgers[0]), before[phase], after[phase])]
    # A rank that waits is not runnable, so what the others lack shows in its waits.
    if (delay := float(after[-1] - before[-1])) > rise.cost / (4 if phase == WAIT else 2):
        finding.cause = "cpu"
        finding.evidence.insert(0, f"ranks spend {format_seconds(delay)} more a step waiting for a CPU")
    # Where the forward pass has no mark, as in a server, it also holds all the code outside the model.
    elif phase in (INPUT, OTHER) or (phase == FORWARD and not (ledgers[0].marks_forward and after[OTHER])):
        seen_in, notes = INPUT if phase == INPUT else OTHER, ledgers[0].notes
        lines = wording.lines_seen(ledgers[0], seen_in, exactly=True)
        wording.point_at(finding, lines, notes.sampled_seconds * rise.cost / rise.after / 3)
        if finding.location and seen_in == OTHER:
            finding.cause, finding.phase = "unknown", PHASES[OTHER]
    _compare_batches(finding, rise, ledgers)
    return finding


def _compare_batches(finding: SpeedFinding, rise: Rise, ledgers: Sequence[Ledger]) -> None:
    if not (sides := list(filter(None, (_work_on_both_sides(rise, ledger) for ledger in ledgers)))):
        return
    before, after = np.mean(sides, axis=0).tolist()
    # Time can follow the square of a batch's size, and that size is known only roughly.
    if after / before - 1 > max(rise.cost / rise.before / 3, noise.LEAST_SHARE):
        finding.evidence.append(f"its batches are {after / before:.2g} times as large as before")
        finding.reason = "more_work" if finding.cause == "compute" else None
    elif finding.cause == "compute":
        finding.evidence.append("the sizes of its batches do not explain that")


def _work_on_both_sides(rise: Rise, ledger: Ledger) -> tuple[float, float] | None:
    """The mean work that held for the most steps before the rise, and that of the latest steps."""
    earlier = [(step, work) for step, work in ledger.notes.work_levels if step < rise.first_step and work > 0]
    since = ledger.work[(ledger.steps >= rise.first_step) & (ledger.work > 0) & (ledger.pauses == 0)]
    if not (earlier and len(since)):
        return None
    lengths = np.diff([float(step) for step, _ in earlier], append=rise.first_step)
    return earlier[int(lengths.argmax())][1], float(since[-_STEPS_FOR_WORK:].mean())


def growth_beyond_peers(rise: Rise, ranks: Sequence[int], ledgers: Sequence[Ledger]) -> float | None:
    """By how much more the first rank's own time grew than that of ranks not listed, if that was measured.

    Which steps happened to be measured moves all ranks' times alike.
    """
    peers = [each for each in ledgers if each.rank not in ranks][:_RANKS_ASKED]
    grown = _growth(rise, [*(each for each in ledgers if each.rank == ranks[0]), *peers])
    own = {rank: _own(after - before) for rank, (before, after) in grown.items()}
    return own.pop(ranks[0]) - statistics.median(own.values() or [0.0]) if ranks[0] in own else None


def _own(times: Floats) -> float:
    return float(times[: len(PHASES)].sum() - times[WAIT])


def _growth(rise: Rise, ledgers: Sequence[Ledger]) -> dict[int, tuple[Floats, Floats]]:
    """Each rank's usual phases, and then its delay for a CPU, before the rise and now."""
    grown = {}
    for ledger in ledgers:
        if sides := _on_both_sides(rise, ledger):
            grown[ledger.rank] = np.median(sides[0], axis=0), np.median(sides[1], axis=0)
    return grown


def _sure_growth(rise: Rise, ledgers: Sequence[Ledger]) -> Floats:
    """Each rank's growth in each phase, less what it may owe to the luck of which steps were measured."""
    grown = [
        np.median(after, axis=0) - np.median(before, axis=0) - 2 * np.hypot(_doubt(before), _doubt(after))
        for before, after in filter(None, (_on_both_sides(rise, ledger) for ledger in ledgers))
    ]
    return np.array([each[: len(PHASES)] for each in grown])


def _doubt(rows: Floats) -> Floats:
    """About the standard error of their median."""
    lower, upper = np.quantile(rows, [0.25, 0.75], axis=0)
    return np.asarray((upper - lower) / np.sqrt(len(rows)))


def _on_both_sides(rise: Rise, ledger: Ledger) -> tuple[Floats, Floats] | None:
    spans = [span for span in ledger.history() if span.sampled_steps]
    before = [span for span in spans if span.first_step + span.steps <= rise.first_step]
    # A job can have slowed more than once, and the rise is reckoned from one of its paces.
    before = [span for span in before if span.typical_seconds < rise.before + rise.cost / 4] or before
    after = [span for span in spans if span.first_step >= rise.first_step][-12:]
    return (_rows(before), _rows(after)) if before and after else None


def _rows(spans: Sequence[Span]) -> Floats:
    return np.array([(*span.phases, span.cpu_delay_seconds / span.steps) for span in spans])


def _ranks_behind(rise: Rise, grown: dict[int, tuple[Floats, Floats]], ledger: Ledger) -> SpeedFinding | None:
    """Name the ranks whose own work grew while the others only wait longer. They need no peers for this."""
    growth = {rank: (after - before)[: len(PHASES)] for rank, (before, after) in grown.items()}
    ranks = [rank for rank, each in growth.items() if _own(each) > rise.cost / 2 > each[WAIT]]
    waiting = [rank for rank, each in growth.items() if each[WAIT] > rise.cost / 2 > _own(each)]
    if not ranks or len(waiting) < len(ranks):
        return None
    phase = max((phase for phase in range(len(PHASES)) if phase != WAIT), key=growth[ranks[0]].__getitem__)
    name, (before, after) = wording.phase_name(phase, ledger), grown[ranks[0]]
    summary = (
        f"{name_ranks(ranks)} became slow in {name}, which costs {wording.a_step(rise.cost, rise.after)}"
    )
    finding = wording.new_finding("straggler", ranks, phase, summary, rise.cost)
    finding.evidence = [f"there, {_grew(name, before[phase], after[phase])}", str(rise)]
    finding.since_step, finding.healthy_peer = rise.first_step, waiting[0]
    if after[-1] - before[-1] > rise.cost / 2:
        finding.cause = "cpu"
    return finding


def _grew(name: str, before: float, after: float) -> str:
    return f"{name} grew from {format_seconds(float(before))} to {format_seconds(float(after))}"
