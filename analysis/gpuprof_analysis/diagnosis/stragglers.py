"""Say which ranks of a recording the others wait for: the engine's findings, with a trace's evidence."""

import statistics

from gpuprof_analysis.diagnosis.causes import explain
from gpuprof_analysis.diagnosis.comparison import Recording
from gpuprof_analysis.wording import counted, microseconds, percent
from gpuprof_protos.formats.finding import Finding
from gpuprof_protos.text.ranks import name_ranks

_OWN_CODE_ADVICE = "Do that function's work less often, on another thread, or on all ranks in the same step."


def as_reported(recording: Recording, members: list[int], found: Finding, *, rotating: bool) -> list[Finding]:
    if found.reason == "pipeline_stage":
        return [_heavy_stage(found)]
    return [_imbalance(recording, members, found)] if rotating else _straggler(recording, members, found)


def _heavy_stage(found: Finding) -> Finding:
    summary = found.summary[0].upper() + found.summary[1:]
    advice = "Move layers from that stage to the others. If it has no more than they do, check its machines."
    return Finding(
        "straggler",
        found.ranks,
        "compute",
        summary,
        found.evidence,
        advice,
        found.seconds_per_step,
        reason=found.reason,
    )


def _straggler(recording: Recording, members: list[int], found: Finding) -> list[Finding]:
    culprits = [member for member in members if recording.rank(member) in found.ranks]
    if not (peers := [member for member in members if member not in culprits]):
        return []
    worst, cost = (
        min(culprits, key=lambda each: _exposed_us(recording, [each])),
        1e6 * (found.seconds_per_step or 0),
    )
    why, who, summary = (
        explain(recording, worst, peers, cost),
        f"rank {recording.rank(worst)}",
        recording.summaries[worst],
    )
    per = "per step" if summary.figures.steps else "in all"
    evidence = [
        f"{who} waited {microseconds(_exposed_us(recording, [worst]))} {per} for communication, "
        f"and the others {microseconds(_exposed_us(recording, peers))}"
    ]
    if waiting := recording.waiting.get(worst):
        evidence[0] += (
            f"; it started {waiting.times_last:,} of {counted(waiting.collectives, 'collective')} last"
        )
    evidence += why.evidence
    if summary.step_count == 1:
        evidence.append("the traces are too short to say whether this repeats")
    sentence = f"The other ranks wait {microseconds(cost)} {per} for {name_ranks(found.ranks)}"
    if why.clause:
        sentence += f": {'it' if len(culprits) == 1 else who} {why.clause}"
    return [
        Finding(
            "straggler",
            found.ranks,
            why.cause,
            sentence,
            evidence,
            _OWN_CODE_ADVICE if found.location and why.cause == "unknown" else why.advice,
            cost / 1e6,
            location=found.location,
        )
    ]


def _imbalance(recording: Recording, members: list[int], found: Finding) -> Finding:
    cost = 1e6 * (found.seconds_per_step or 0)
    step_us = statistics.median(recording.summaries[member].step_us or 0 for member in members)
    return Finding(
        "imbalance",
        [],
        "unknown",
        f"Ranks wait {microseconds(cost)} per step for each other, and no one rank is to blame",
        [f"that is {percent(cost, step_us)} of a step of {microseconds(step_us)}", *found.evidence],
        "Even out the work in a step, such as by batching samples of similar length, and check "
        "that ranks do not compete for cores.",
        cost / 1e6,
    )


def _exposed_us(recording: Recording, members: list[int]) -> float:
    """Returns the members' median communication per step that compute does not cover.

    Without a GPU, or with gloo beside one, waiting shows on the host.
    """
    return statistics.median(
        max(
            summary.times.exposed_comm_us + summary.times.exposed_bypass_us if summary.times else 0,
            summary.figures.phases_us.get("communication", 0),
        )
        / summary.step_count
        for summary in map(recording.summaries.__getitem__, members)
    )
