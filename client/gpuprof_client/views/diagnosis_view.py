"""Show a diagnosis."""

from gpuprof_client.views.stack_view import hang_stack_lines
from gpuprof_daemon.api.inspection import ENDED, HEALTHY, PROBLEM, Diagnosis
from gpuprof_protos.text.units import format_moment, format_seconds

OUTCOMES = {
    "finished": "ended normally",
    "cancelled": "was cancelled",
    "crashed": "crashed",
    "timed_out": "timed out",
}
_UNEVEN = 1.1


def headline(diagnosis: Diagnosis) -> str:
    usual, mean = diagnosis.step_seconds, diagnosis.mean_step_seconds
    pace = f", {format_seconds(usual)} a step" if usual else ""
    if usual and mean and max(mean / usual, usual / mean) > _UNEVEN:
        pace = f", {format_seconds(mean)} a step on average ({format_seconds(usual)} for most)"
    ranks = f"{diagnosis.ranks_seen} rank{'s' * (diagnosis.ranks_seen != 1)}"
    if end := diagnosis.end:
        restarts = f", in attempt {end.attempt}" if end.attempt else ""
        how = f"{OUTCOMES.get(end.outcome, 'ended')} on {format_moment(end.at)}{restarts}"
        return f"Job {diagnosis.job_id} {how}: {ranks} at step {diagnosis.step}{pace}"
    if diagnosis.step is None:
        return f"Job {diagnosis.job_id}: {ranks}, sampled from outside"
    return f"Job {diagnosis.job_id}: {ranks} at step {diagnosis.step}{pace}"


def verdict(diagnosis: Diagnosis) -> str:
    if diagnosis.verdict == HEALTHY:
        return "No straggler, slowdown, slow step, bottleneck or hang was found."
    return "" if diagnosis.verdict == PROBLEM else "There is too little data to say whether it is healthy."


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    lines, notes = [headline(diagnosis)], diagnosis.notes
    if diagnosis.verdict == HEALTHY:
        lines.append(verdict(diagnosis))
    elif diagnosis.verdict == ENDED:
        lines.append("No rank crashed.")
    elif diagnosis.end and diagnosis.verdict != PROBLEM:
        lines.insert(0, f"There is too little data to say why the job ended: {''.join(notes[:1])}")
        notes = notes[1:]
    elif diagnosis.verdict != PROBLEM:
        lines.insert(0, f"There is too little data to call the job healthy: {''.join(notes[:1])}")
        notes = notes[1:]
    for finding in diagnosis.findings:
        lines.append(f"{finding.kind.upper()}: {finding.summary}")
        if finding.location and finding.kind != "hang":
            is_sampled = finding.kind == "crash" and not finding.stack
            lines.append(f"  {'last seen ' * is_sampled}in {finding.location}")
        lines += [f"  {line}" for line in finding.evidence]
        lines += [f"  {line}" for line in hang_stack_lines(finding)]
    lines += [
        f"{name.title()}s take {share:.0%} of the time." for name, share in diagnosis.pause_shares.items()
    ]
    lines += [f"Note: {note}" for note in notes]
    return lines + [f"Next: {finding.advice}" for finding in diagnosis.findings[:1]]
