"""Find time that all ranks lose alike: to compiling again, input, garbage collection and their own Python."""

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, own_python, wording
from gpuprof_analysis.diagnosis.speed.ledger import Account, Floats, SpeedFinding, a_few
from gpuprof_analysis.diagnosis.speed.window import RANKS_ASKED, Window
from gpuprof_protos.formats.ledger import COMPILE
from gpuprof_protos.formats.vitals import GC, INPUT, OTHER, WAIT
from gpuprof_protos.text.units import format_seconds

_ADVICE = {
    INPUT: "give the DataLoader more workers, or prepare the data ahead",
    GC: wording.FREEZE_THE_HEAP,
    OTHER: "do that work less often, or on another thread",
}
_COLLECT_LESS = "call gc.collect() only every few hundred steps"


def find_recompilation(window: Window, account: Account) -> None:
    better = window.own.copy()
    better[..., COMPILE] = 0
    compiled = window.own[..., COMPILE] > 0
    # Compiling in only one step is a start, or a slow step.
    if compiled.any(0).sum() > 1 and window.noise.is_real(gain := window.gain(better), window.step_seconds):
        cost, count = float(gain.mean()), len(window.steps)
        summary = (
            f"torch.compile keeps compiling again, which costs {wording.a_step(cost, window.step_seconds)}"
        )
        ranks = [] if compiled.any(1).all() else window.table.ranks[compiled.any(1)].tolist()
        finding = wording.new_finding("straggler" if ranks else "bottleneck", ranks, COMPILE, summary, cost)
        each = format_seconds(float(window.own[..., COMPILE][compiled].mean()))
        finding.evidence = [
            f"{compiled.any(0).sum()} of the last {count} measured steps compiled, for {each}"
        ]
        wording.add_recompilation(finding, window.table.ledgers)
        account.findings.append(finding)
    window.own = better


def find_waste(window: Window, account: Account) -> None:
    ledgers = a_few(window.table.ledgers, RANKS_ASKED)
    sampled = sum(ledger.notes.sampled_seconds for ledger in ledgers) or 1.0

    def judge(phase: int, lines: own_python.Lines, better: Floats) -> None:
        # A lack of CPUs stretches all phases alike, and only by chance adds a whole wait to a short one.
        doubt = min(window.doubt, noise.SCHEDULER_SECONDS)
        if window.noise.is_real(gain := window.gain(better), window.step_seconds, allowance=doubt):
            account.findings.append(_explain(window, phase, float(window.noise.level(gain)), lines, sampled))
            window.own = better

    for phase in (INPUT, GC):
        if noise.costs_enough(window.own[..., phase].sum(0).max(), window.step_seconds):
            seen = (wording.lines_seen(ledger, phase, exactly=True) for ledger in ledgers)
            judge(phase, sum(seen, own_python.Lines()), _without_shared(window, phase))
    if found := own_python.shared_by(ledgers, window, account):
        judge(OTHER, *found)
    least_wait = float(window.noise.level(window.times[..., WAIT].min(0)))
    if (
        len(window.own) > 1
        and not window.table.pipeline
        and noise.costs_enough(least_wait / 4, window.step_seconds)
    ):
        waited = wording.a_step(least_wait, window.step_seconds)
        account.remarks.append(f"even the last rank waits for communication for {waited}")


def _without_shared(window: Window, phase: int) -> Floats:
    """The own times less as much of the phase as all peers have. More than that makes a straggler."""
    better = window.own.copy()
    for peers in window.table.peers:
        means = better[peers, :, phase].mean(1, keepdims=True)
        # A straggler that has been taken away has its peers' times, but did not share their waste.
        shared = min(means.min(), window.times[peers, :, phase].mean(1).min())
        better[peers, :, phase] *= 1 - shared / np.maximum(means, 1e-9)
    return better


def _explain(
    window: Window, phase: int, cost: float, lines: own_python.Lines, sampled: float
) -> SpeedFinding:
    what = "the job's own Python, outside the model," if phase == OTHER else wording.PHASE_NAMES[phase]
    summary = f"{what} takes {wording.a_step(cost, window.step_seconds)}" + " on every rank" * (
        len(window.own) > 1
    )
    finding = wording.new_finding("bottleneck", [], phase, summary, cost)
    finding.cause = "host" if phase == OTHER else finding.cause
    finding.healthy_peer = int(np.min(window.table.ranks))
    wording.point_at(finding, lines, lines.total() / 3)
    functions = wording.by_function(lines)[:3]
    finding.evidence = [
        f"about {wording.percent(seconds / sampled)} of the time is in {location}"
        for location, seconds in functions
        if len(functions) > 1 and seconds / sampled > noise.LEAST_SHARE
    ]
    finding.advice = _COLLECT_LESS if phase == GC and finding.location else _ADVICE[phase]
    return finding
