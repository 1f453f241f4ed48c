"""Run the engine over a recording, and give its findings the kinds and the advice that `report` uses."""

import itertools
from dataclasses import replace

from gpuprof_analysis.diagnosis import stragglers
from gpuprof_analysis.diagnosis.advice import find_waste
from gpuprof_analysis.diagnosis.comparison import Recording
from gpuprof_analysis.diagnosis.device_time import find_lost_device_time
from gpuprof_analysis.diagnosis.earlier_steps import EarlierSteps
from gpuprof_analysis.diagnosis.speed.engine import account_for
from gpuprof_analysis.diagnosis.speed.ledger import SpeedFinding
from gpuprof_analysis.diagnosis.trace_ledgers import groups_of, ledgers_of
from gpuprof_analysis.wording import PHASES, microseconds
from gpuprof_protos.formats.finding import Finding
from gpuprof_protos.grouping import flat, group_by
from gpuprof_protos.text.ranks import name_ranks

_KINDS_OF_WASTE = {"input": "input_bound", "gc": "gc_pauses"}
_RECOMPILING_ADVICE = "Mark the changing size with torch._dynamo.mark_dynamic, or pad inputs to a few sizes."
_SLOW_STEP_ADVICE = (
    "Look for what runs only now and then: checkpoints, evaluation, logging, recompiling, a new epoch."
)


def findings_of(recording: Recording) -> tuple[list[Finding], str | None]:
    """Returns the findings, and a large loss that the recording has too few steps to be sure of."""
    found: list[Finding] = []
    doubt = None
    for members in groups_of(recording):
        account = account_for(ledgers_of(recording, members), coupled=True, one_look=True)
        earlier = EarlierSteps(recording, members)
        if account.suspected and earlier.confirm(account.suspected):
            account.findings.append(account.suspected)
        for each in itertools.filterfalse(earlier.explain, account.findings):
            found += map(earlier.with_its_reason, _as_reported(recording, members, each))
        found += earlier.uneven_batches()
        if account.suspected:
            doubt = f"it takes more steps to be sure that {account.suspected.summary}"
    found = _joined(found)
    found += [each for each in find_lost_device_time(recording) if not _repeats(each, found)]
    return found + find_waste(recording.summaries, found), doubt


def _as_reported(recording: Recording, members: list[int], found: SpeedFinding) -> list[Finding]:
    recurs_on_one = len(found.slow_steps) > 1 and found.ranks and not found.rotating
    if found.reason != "recompilation" and (found.kind == "straggler" or recurs_on_one):
        return stragglers.as_reported(recording, members, found, rotating=found.rotating)
    # Where work is missing from a trace, the time spent waiting for it passes for the job's own Python.
    is_partial = any(recording.summaries[member].figures.problems for member in members)
    if is_partial and (found.kind, found.cause) == ("bottleneck", "host"):
        return []
    known = (recording.summaries[member].figures.rank for member in members)
    everyone = sorted(rank for rank in known if rank is not None)
    finding = Finding(
        "slow_step" if found.kind == "spike" else _KINDS_OF_WASTE.get(found.cause, found.kind),
        found.ranks or everyone * (found.kind != "spike" or len(members) == 1),
        found.cause,
        _sentence(found.summary).replace(" on every rank", f" on {name_ranks(everyone)}"),
        found.evidence,
        _RECOMPILING_ADVICE if found.reason else _SLOW_STEP_ADVICE,
        found.seconds_per_step,
        reason=found.reason,
        location=found.location,
    )
    if not recording.summaries[members[0]].figures.steps:
        finding.summary = finding.summary.replace(" a step (", " in all (")
    if len(found.slow_steps) == 1:
        finding.summary = f"Step {found.slow_steps[0]} was slow: {found.summary}"
    if found.advice:
        finding.advice = f"{_sentence(found.advice)}."
    if found.kind == "bottleneck" and not found.reason:
        finding.evidence = found.evidence + _host_time(recording, members[0], found.cause)
    return [finding]


def _sentence(text: str) -> str:
    return text if text.startswith("torch.") else text[0].upper() + text[1:]


def _host_time(recording: Recording, member: int, cause: str) -> list[str]:
    from_samples = ["the function is from samples of the stack before the capture"]
    summary = recording.summaries[member]
    if (time := summary.figures.phases_us.get(cause)) is None:
        return from_samples
    return [f"the host spends {microseconds(time / summary.step_count)} {PHASES[cause]}"]


def _joined(findings: list[Finding]) -> list[Finding]:
    """Make one finding of those that ranks which were judged apart have in common."""
    joined = []
    for alike in group_by(
        findings,
        lambda each: id(each) if each.kind in ("straggler", "imbalance") else (each.kind, each.cause),
    ).values():
        if len(alike) > 1 and len(ranks := flat(each.ranks for each in alike)) == len(set(ranks)) == len(
            alike
        ):
            typical = sorted(alike, key=lambda each: each.seconds_per_step or 0)[len(alike) // 2]
            evidence = [f"the figures are of {name_ranks(typical.ranks)}", *typical.evidence]
            alike = [replace(typical, ranks=sorted(ranks), evidence=evidence)]
            alike[0].summary += f" on {name_ranks(ranks)}"
        joined += alike
    return joined


def _repeats(finding: Finding, others: list[Finding]) -> bool:
    """Whether a finding about the GPU's time only restates why these ranks are slow."""
    return finding.kind != "no_kernels" and any(
        finding.ranks
        and set(finding.ranks) <= set(other.ranks)
        and (finding.cause == other.cause or (other.reason == "recompilation" and finding.cause == "host"))
        for other in others
    )
