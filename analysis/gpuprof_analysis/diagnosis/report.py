"""From summaries to an answer: findings, each rank's figures, and the ranks side by side."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuprof_analysis.diagnosis.comparison import Comparison, Recording, describe
from gpuprof_analysis.diagnosis.recordings import find_recordings
from gpuprof_analysis.diagnosis.roofline import with_roofline
from gpuprof_analysis.model.rank_summary import RankSummary
from gpuprof_analysis.model.work import Peaks
from gpuprof_protos.formats.finding import Finding
from gpuprof_protos.text.ranks import name_ranks


@dataclass(frozen=True)
class Report:
    summaries: list[RankSummary]
    findings: list[Finding]
    """The most costly first."""
    comparisons: list[Comparison]
    """One for each recording. A capture is one recording."""
    notes: list[str]
    unseen: str | None = None
    """Why having no findings does not show that all is well."""
    cost_notes: list[str] = field(default_factory=list)
    """Those of the notes that must go wherever the findings' costs are quoted."""


def build_report(summaries: Sequence[RankSummary], peaks: Peaks | None = None) -> Report:
    """Judges the summaries. `peaks` replace what is known of their devices."""
    # These import numpy, which is slow to load.
    from gpuprof_analysis.diagnosis.advice import held_back
    from gpuprof_analysis.diagnosis.device_time import out_of_sight
    from gpuprof_analysis.diagnosis.earlier_steps import slowed_by_profiling
    from gpuprof_analysis.diagnosis.trace_findings import findings_of

    rated = (with_roofline(summary, peaks) for summary in summaries)
    ordered = sorted(rated, key=lambda summary: (summary.figures.rank is None, summary.figures.rank or 0))
    recordings = find_recordings(ordered)
    findings, comparisons, first_doubt = [], [], None
    for members in recordings:
        recording = Recording.of(members)
        found, doubt = findings_of(recording)
        first_doubt = first_doubt or doubt
        if len(recordings) > 1:
            for finding in found:
                finding.evidence.append(f"in {_name_files(members)}")
        findings += found
        comparisons.append(describe(recording))
        comparisons[-1].stragglers = sorted(
            rank for each in found if each.kind == "straggler" for rank in each.ranks
        )
    findings.sort(key=lambda finding: -(finding.seconds_per_step or 0))
    unseen = None if findings else out_of_sight(ordered) or first_doubt
    cost_notes = slowed_by_profiling(ordered) if findings else []
    notes = _notes(ordered, len(recordings)) + held_back(ordered, findings) + cost_notes
    return Report(ordered, findings, comparisons, notes, unseen, cost_notes)


def _name_files(summaries: Sequence[RankSummary]) -> str:
    first = summaries[0].figures.file
    return first if len(summaries) == 1 else f"{first} and the {len(summaries) - 1} recorded with it"


def _notes(summaries: list[RankSummary], recordings: int) -> list[str]:
    counts = Counter(summary.figures.rank for summary in summaries)
    notes = []
    if repeated := [rank for rank, count in counts.items() if rank is not None and count > 1]:
        notes.append(
            f"several files are of {name_ranks(repeated)}; all are listed, as {recordings} recordings"
        )
    if counts[None] and len(summaries) > 1:
        names = [os.path.basename(each.figures.file) for each in summaries if each.figures.rank is None]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        notes.append(f"no rank is given in {', '.join(names[:3])}{more}, so no comparison includes that")
    if any(each.figures.format == "nsys" and each.figures.kernel_count for each in summaries):
        notes.append("kernels are classed by their names; advice on them needs a trace from torch.profiler")
    return notes
