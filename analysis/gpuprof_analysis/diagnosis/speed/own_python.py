"""Price the job's own Python outside the model, from stack samples and the phase that holds it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, wording
from gpuprof_analysis.diagnosis.speed.ledger import Account, Floats, Ledger
from gpuprof_analysis.diagnosis.speed.window import Window
from gpuprof_protos.formats.vitals import FORWARD, OTHER
from gpuprof_protos.text.frames import Location

Lines = Counter[Location | None]

# A count of samples is good to its square root, and this one is three times that.
_FEWEST_SAMPLES = 9
# A line that is inside torch for more times its own time than this is there to run the model.
_MOST_IN_CALLS = 2


def shared_by(ledgers: Sequence[Ledger], window: Window, account: Account) -> tuple[Lines, Floats] | None:
    """The lines that all these ranks spend time in, and the window's own times without them."""
    sampled, samples = (
        sum(each.notes.sampled_seconds for each in ledgers),
        sum(each.notes.samples for each in ledgers),
    )
    if not sampled or window.table.hides_waits:
        return None
    seen = [_with_its_calls(ledger) for ledger in ledgers]
    if not _fills_its_phase(window, sum(map(Counter.total, seen)) / sampled * window.usual_seconds):
        seen = [wording.lines_seen(ledger, OTHER, exactly=True) for ledger in ledgers]
    lines = sum(seen, Lines())
    share = lines.total() / sampled
    is_shared = all(
        own.total() > share / 3 * ledger.notes.sampled_seconds > 0
        for own, ledger in zip(seen, ledgers, strict=True)
    )
    if share * samples < _FEWEST_SAMPLES or not is_shared:
        _note_too_few_samples(ledgers, window, account)
        return None
    seconds = share * window.usual_seconds
    # Most samples are then from before, and would understate it.
    if not (window.noise.one_look or _fills_its_phase(window, seconds)) and _has_just_slowed(window):
        account.unseen.append("steps have just become slower; try again shortly")
        return None
    return lines, _without(window, seconds)


def _with_its_calls(ledger: Ledger) -> Lines:
    """Its own Python's lines, with the samples that found those same lines inside torch.

    The agent gets the GIL when a call lets go of it, so Python between many short calls is often seen in one.
    """
    lines, in_torch = (wording.lines_seen(ledger, phase, exactly=True) for phase in (OTHER, FORWARD))
    return lines + Lines(
        {line: min(in_torch[line], _MOST_IN_CALLS * own) for line, own in lines.items() if line}
    )


def _note_too_few_samples(ledgers: Sequence[Ledger], window: Window, account: Account) -> None:
    """A change of pace makes ranks drop their samples, and a costly phase is no healthier for that."""
    seconds = float(window.noise.level(window.own[..., OTHER].min(0)))
    expected = seconds / window.usual_seconds * min(ledger.notes.samples for ledger in ledgers)
    # For a smaller phase, all the samples that a rank keeps would be too few.
    is_large = noise.costs_enough(seconds / 2, window.step_seconds)
    if is_large and 0 < expected < _FEWEST_SAMPLES and not window.noise.one_look:
        account.unseen.append(
            f"code outside the model takes {wording.a_step(seconds, window.step_seconds)}, "
            "but too few stack samples show what it does; try again shortly"
        )


def _has_just_slowed(window: Window) -> bool:
    walls = window.times.sum(-1).mean(0)
    return bool(noise.has_begun(walls - np.median(walls[: len(walls) // 4 + 1]), window.step_seconds))


def _fills_its_phase(window: Window, sampled_seconds: float) -> bool:
    """Whether the measured phase is the price of the job's own Python. Samples are few, so half will do."""
    return window.ledger(0).marks_forward and sampled_seconds > float(window.own[..., OTHER].mean()) / 2


def _without(window: Window, sampled_seconds: float) -> Floats:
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
