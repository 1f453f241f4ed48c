"""Find time that all ranks lose alike: to compiling again, input, garbage collection and their own Python."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import Account, Floats, Ledger, SpeedFinding
from gpuprof_analysis.diagnosis.speed.window import RANKS_ASKED, Window
from gpuprof_protos.formats.ledger import COMPILE
from gpuprof_protos.formats.vitals import FORWARD, GC, INPUT, OTHER, WAIT
from gpuprof_protos.text.frames import Location
from gpuprof_protos.text.units import format_seconds

_ADVICE = {
    INPUT: "give the DataLoader more workers, or prepare the data ahead",
    GC: wording.FREEZE_THE_HEAP,
    OTHER: "do that work less often, or on another thread",
}
_COLLECT_LESS = "call gc.collect() only every few hundred steps"
# A count of samples is good to its square root, and this one is three times that.
_FEWEST_SAMPLES = 9
# A line that is inside torch for more times its own time than this is there to run the model.
_MOST_IN_CALLS = 2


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
    ledgers = window.table.ledgers[:: 1 + len(window.own) // RANKS_ASKED]
    for phase in (INPUT, GC, OTHER):
        if phase != OTHER and not noise.costs_enough(
            window.own[..., phase].sum(0).max(), window.step_seconds
        ):
            continue
        lines = sum(
            (wording.lines_seen(ledger, phase, exactly=True) for ledger in ledgers),
            Counter[Location | None](),
        )
        sampled = sum(ledger.notes.sampled_seconds for ledger in ledgers) or 1.0
        better = _without_shared(window, phase)
        if phase == OTHER:
            share = lines.total() / sampled
            samples = share * sum(ledger.notes.samples for ledger in ledgers)
            is_shared = min(wording.share_seen(ledger, OTHER) for ledger in ledgers) > share / 3
            if samples < _FEWEST_SAMPLES or not is_shared or window.table.hides_waits:
                continue
            seconds = share * window.usual_seconds
            whole = seconds + _in_calls_of(lines, ledgers) / sampled * window.usual_seconds
            seconds = whole if _fills_its_phase(window, whole) else seconds
            # Most samples are then from before, and would understate it.
            if not (window.noise.one_look or _fills_its_phase(window, seconds)) and _has_just_slowed(window):
                account.unseen.append("steps have just become slower; try again shortly")
                continue
            better = _without_own_python(window, seconds)
        # A lack of CPUs stretches all phases alike, and only by chance adds a whole wait to a short one.
        doubt = min(window.doubt, noise.SCHEDULER_SECONDS)
        if window.noise.is_real(gain := window.gain(better), window.step_seconds, allowance=doubt):
            account.findings.append(_explain(window, phase, float(window.noise.level(gain)), lines, sampled))
            window.own = better
    least_wait = float(window.noise.level(window.times[..., WAIT].min(0)))
    if (
        len(window.own) > 1
        and not window.table.pipeline
        and noise.costs_enough(least_wait / 4, window.step_seconds)
    ):
        waited = wording.a_step(least_wait, window.step_seconds)
        account.remarks.append(f"even the last rank waits for communication for {waited}")


def _in_calls_of(lines: Counter[Location | None], ledgers: Sequence[Ledger]) -> float:
    """The seconds for which samples found these same lines inside torch.

    The agent gets the GIL when a call lets go of it, so Python between many short calls is often seen in one.
    """
    seen = sum(
        (wording.lines_seen(each, FORWARD, exactly=True) for each in ledgers), Counter[Location | None]()
    )
    return sum(min(seen[line], _MOST_IN_CALLS * seconds) for line, seconds in lines.items() if line)


def _has_just_slowed(window: Window) -> bool:
    walls = window.times.sum(-1).mean(0)
    return bool(noise.has_begun(walls - np.median(walls[: len(walls) // 4 + 1]), window.step_seconds))


def _without_shared(window: Window, phase: int) -> Floats:
    """The own times less as much of the phase as all peers have. More than that makes a straggler."""
    better = window.own.copy()
    for peers in window.table.peers:
        means = better[peers, :, phase].mean(1, keepdims=True)
        # A straggler that has been taken away has its peers' times, but did not share their waste.
        shared = min(means.min(), window.times[peers, :, phase].mean(1).min())
        better[peers, :, phase] *= 1 - shared / np.maximum(means, 1e-9)
    return better


def _fills_its_phase(window: Window, sampled_seconds: float) -> bool:
    """Whether the measured phase is the price of the job's own Python. Samples are few, so half will do."""
    return window.ledger(0).marks_forward and sampled_seconds > float(window.own[..., OTHER].mean()) / 2


def _without_own_python(window: Window, sampled_seconds: float) -> Floats:
    """The own times less what stack samples found in the job's own Python, outside the model.

    The rest of that phase is torch's work, such as clipping gradients. On a GPU, Python costs only while the
    device has nothing to do, which shows only where the forward pass has a mark of its own.
    """
    ledger, better = window.table.ledgers[0], window.own.copy()
    if ledger.marks_forward or not ledger.on_gpu:
        phase = OTHER if ledger.marks_forward else FORWARD
        share = sampled_seconds / max(float(window.own[..., phase].mean()), 1e-9)
        better[..., phase] *= 0 if _fills_its_phase(window, sampled_seconds) else max(0.0, 1 - share)
    return better


def _explain(
    window: Window, phase: int, cost: float, lines: Counter[Location | None], sampled: float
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
