"""Fold what a capture shows into the live diagnosis that it was taken for."""

import shlex

from gpuprof_analysis.diagnosis.report import Report
from gpuprof_client.api.results import Capture
from gpuprof_client.report.brief import headline
from gpuprof_daemon.api.inspection import PROBLEM, Diagnosis, LiveFinding


def fold(diagnosis: Diagnosis, capture: Capture, report: Report | None) -> None:
    """A live finding rests on more steps, so a capture adds to it and never replaces it."""
    if report is None:
        errors = sorted({result.error for result in capture.ranks if result.error})
        diagnosis.notes.append(f"capture {capture.capture_id} saved nothing to read: {'; '.join(errors)}")
        return
    from gpuprof_analysis.diagnosis.advice import is_tuning  # It loads numpy, which is slow.

    live = list(diagnosis.findings)
    for found in report.findings:
        alike = (each for each in live if (each.ranks or found.ranks) == found.ranks)
        if is_tuning(found):
            diagnosis.notes.append(f"the capture also shows: {found.summary}")
        elif same := next((each for each in alike if found.cause in (each.cause, "unknown")), None):
            same.evidence += [f"in the capture: {found.summary}", *found.evidence[:2]]
            same.location = same.location or found.location
        elif live:
            diagnosis.notes.append(f"the capture also shows: {found.summary}")
        else:
            diagnosis.findings.append(LiveFinding(**vars(found)))
            diagnosis.verdict = PROBLEM
    shown = "" if report.findings else ", which has no finding of its own"
    diagnosis.notes.append(f"capture {capture.capture_id} was taken{shown}. {headline(report) or ''}".strip())
    diagnosis.notes += report.cost_notes
    for finding in diagnosis.findings:
        finding.advice = f"gpuprof-ctl report {shlex.quote(str(capture.directory))}"
