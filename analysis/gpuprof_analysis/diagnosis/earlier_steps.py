"""Set a capture's findings beside the steps that its ranks measured before it.

A trace has few steps, and does not say how large their batches were.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuprof_analysis.diagnosis.comparison import Recording
from gpuprof_analysis.diagnosis.speed.engine import account_for
from gpuprof_analysis.diagnosis.speed.ledger import Ledger, SpeedFinding
from gpuprof_analysis.diagnosis.speed.noise import FEWEST_STEPS
from gpuprof_analysis.diagnosis.speed.wording import how_to_even_out
from gpuprof_analysis.model.rank_summary import RankSummary
from gpuprof_protos.formats.finding import Finding
from gpuprof_protos.formats.ledger import MOST_RECENT, Entry, Notes
from gpuprof_protos.formats.vitals import PHASES
from gpuprof_protos.text.units import format_seconds

# In a few steps one rank can happen to have all the large batches, but seldom at more times their usual cost.
_MOST_BAD_LUCK = 3
_LARGEST = 1e15
# Costs are meant to be right to within 15%. Where steps vary, a few can match the longer ones by chance.
_MOST_INFLATION, _LONGER_STEPS = 1.15, 0.8
_MACHINE_ADVICE = "Check this rank's GPU and its host, for throttling or a busy neighbour."


class EarlierSteps:
    def __init__(self, recording: Recording, members: list[int]) -> None:
        self._findings = _earlier_findings(recording, members)
        self._uneven = next(
            (each for each in self._findings if each.rotating and each.reason == "more_work"), None
        )
        notes = recording.summaries[members[0]].notes or Notes()
        self._work_advice = f"{how_to_even_out(notes).capitalize()}."

    def uneven_batches(self) -> list[Finding]:
        if (found := self._uneven) is None:
            return []
        summary, cost = f"T{found.summary[1:]}", found.seconds_per_step
        evidence = [found.evidence[0], "these figures are of the steps before the capture"]
        return [
            Finding(
                "imbalance", [], "compute", summary, evidence, self._work_advice, cost, reason=found.reason
            )
        ]

    def explain(self, found: SpeedFinding) -> bool:
        """Whether a finding of the trace shows only how the uneven batches fell in its few steps."""
        if self._uneven is None or (found.kind, found.cause) != ("straggler", "compute") or found.reason:
            return False
        is_luck = (found.seconds_per_step or 0) < _MOST_BAD_LUCK * (self._uneven.seconds_per_step or 0)
        return found.rotating or (is_luck and self._about(found) is None)

    def confirm(self, found: SpeedFinding) -> bool:
        """Whether they have a finding that the trace has too few steps to be sure of."""
        return any((each.ranks, each.cause) == (found.ranks, found.cause) for each in self._findings)

    def with_its_reason(self, finding: Finding) -> Finding:
        same = self._about(finding)
        if finding.reason or same is None or same.reason not in ("more_work", "slower_machine"):
            return finding
        if finding.cause != "compute" and (finding.cause, same.reason) != ("unknown", "more_work"):
            return finding
        return replace(
            finding,
            reason=same.reason,
            evidence=[*finding.evidence, f"before the capture: {same.evidence[-1]}"],
            advice=self._work_advice if same.reason == "more_work" else _MACHINE_ADVICE,
        )

    def _about(self, finding: Finding) -> SpeedFinding | None:
        alike = (each for each in self._findings if each.ranks == finding.ranks and not each.rotating)
        return next(alike, None)


def slowed_by_profiling(summaries: Sequence[RankSummary]) -> list[str]:
    """A note, if some rank's recorded steps took longer than the job's steps do otherwise."""
    for summary in summaries:
        walls = [sum(each.phases) for each in _earlier_entries(summary)]
        during = (summary.step_us or 0) / 1e6 if summary.figures.steps else 0
        if len(walls) >= FEWEST_STEPS and during > _MOST_INFLATION * np.quantile(walls, _LONGER_STEPS):
            before = format_seconds(float(np.median(walls)))
            return [
                f"steps took {format_seconds(during)} while recorded and {before} before the capture, "
                "so its costs may be too high; profiling slows the host, most of all with --stacks"
            ]
    return []


def _earlier_entries(summary: RankSummary) -> list[Entry]:
    latest = (summary.notes or Notes()).earlier[-MOST_RECENT:]
    return sorted({each.step: each for each in latest if _is_sound(each)}.values())


def _earlier_findings(recording: Recording, members: list[int]) -> list[SpeedFinding]:
    ledgers = []
    for member in members:
        notes = recording.summaries[member].notes or Notes()
        rows = _earlier_entries(recording.summaries[member])
        if len(rows) < FEWEST_STEPS:
            return []
        steps, work, passes, pauses, _, phases = map(np.array, zip(*rows, strict=True))
        times = np.pad(phases, ((0, 0), (0, 1)))
        ledgers.append(Ledger(recording.rank(member), steps, times, work, passes, (pauses > 0).astype(int)))
        ledgers[-1].model, ledgers[-1].notes = notes.model, notes
        ledgers[-1].marks_forward = not notes.model.endswith("/")
    return account_for(ledgers, coupled=True).findings


def _is_sound(entry: Entry) -> bool:
    numbers = (entry.step, entry.work, entry.passes, *entry.phases)
    return len(entry.phases) == len(PHASES) and any(entry.phases) and all(0 <= n < _LARGEST for n in numbers)
