"""A report in a few lines, for the end of a capture. It loads none of the readers."""

import statistics
from collections import defaultdict

from gpuprof_analysis.diagnosis.overview import median_step_us
from gpuprof_analysis.diagnosis.report import Report
from gpuprof_analysis.model.rank_summary import RankSummary
from gpuprof_analysis.wording import counted, microseconds, percent

_MOST_FINDINGS = 3
_UNEVEN = 1.25


def brief_lines(report: Report) -> list[str]:
    lines = [line] if (line := headline(report)) else []
    for finding in report.findings[:_MOST_FINDINGS]:
        lines.append(f"- {finding.summary}")
        if finding.location:
            lines.append(f"  in {finding.location}")
    if more := len(report.findings[_MOST_FINDINGS:]):
        lines.append(f"- and {counted(more, 'more finding')}")
    if report.findings and report.findings[0].advice:
        lines.append(f"Try: {report.findings[0].advice}")
    return lines if report.findings or not lines else [*lines, no_findings(report)]


def no_findings(report: Report) -> str:
    return f"Too little was recorded to judge: {report.unseen}." if report.unseen else "No findings."


def headline(report: Report) -> str | None:
    timed = [summary for summary in report.summaries if summary.times and summary.times.span_us > 0]
    if not timed:
        return None
    means: dict[str, float] = defaultdict(float)
    for each in filter(None, (summary.times for summary in timed)):
        for part, time in each.finer_parts().items():
            means[part] += time / each.span_us / len(timed)
    parts = [f"{percent(share, 1)} {part}" for part, share in means.items() if share >= 0.005]
    bases = sorted({times.basis.upper() for summary in timed if (times := summary.figures.breakdown)})
    what = "A step takes" if all(summary.figures.profiler_steps for summary in timed) else "The profile spans"
    return f"{what} {_pace(timed)}. {' or '.join(bases)} time: {', '.join(parts)}"


def _pace(summaries: list[RankSummary]) -> str:
    """The shares beside it are of the mean step, so that is given too where slow steps lift it."""
    median = median_step_us(summaries) or 0
    later = [step.duration_us for summary in summaries for step in summary.figures.steps[1:]]
    if len(later) > len(summaries) and (mean := statistics.fmean(later)) > _UNEVEN * median:
        return f"{microseconds(median)}, or {microseconds(mean)} on average"
    return microseconds(median)
