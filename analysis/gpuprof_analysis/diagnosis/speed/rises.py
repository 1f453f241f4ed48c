"""Find in a job's history since which step it has been slower than it was."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuprof_analysis.diagnosis.speed import noise, work_fit
from gpuprof_analysis.diagnosis.speed.ledger import Floats, Ledger
from gpuprof_analysis.diagnosis.speed.window import steps_in_window
from gpuprof_protos.formats.ledger import ESTIMATED, MOST_SLOW, SLOW_FACTOR
from gpuprof_protos.formats.vitals import Span
from gpuprof_protos.grouping import flat
from gpuprof_protos.text.units import format_seconds

# A past is a few separate looks at the job, so that its spread is known, and so is the time since.
FEWEST_SPANS = 4
# Among uneven steps, means of this many are steady to a few percent. Fewer show a large rise sooner.
_BLOCKS_OF_STEPS = (128, 64, 32, 16, 8)
# Each look tries hundreds of onsets, so odds of one in a thousand take this many standard errors.
_ERRORS_OF_A_RISE = 4.5
# One pause more or less in such a block changes what they took by an eighth.
_GAPS_IN_A_BLOCK = 8


@dataclass(frozen=True)
class Rise:
    first_step: int
    before: float
    after: float
    lasted_seconds: float
    fills_window: bool
    may_be_luck: bool = False
    """Steps are too uneven for it to be a finding yet, though it can bear one out."""

    @property
    def cost(self) -> float:
        return self.after - self.before

    def __str__(self) -> str:
        return (
            f"steps have taken {format_seconds(self.after)} since about step {self.first_step}, "
            f"and took {format_seconds(self.before)} before"
        )


def rise_of(ledger: Ledger, slow_seconds: Mapping[int, float], *, has_slow_steps: bool) -> Rise | None:
    """The rise in a rank's step time. `slow_seconds` has what its rare slow steps and pauses lost."""
    if not (spans := ledger.history()):
        return None
    window_steps = steps_in_window(float(np.median([span.typical_seconds for span in spans[-5:]])))
    usual = (ledger.passes != ESTIMATED) & ~np.isin(ledger.steps, list(slow_seconds))
    walls = ledger.times[usual].sum(1)
    if not _is_uneven(walls, ledger.work[usual]):
        return find_rise(spans, window_steps, ledger, has_slow_steps=has_slow_steps)
    # Spans are matched with steps by their numbers, which a job can set back.
    set_back = np.flatnonzero(np.diff([span.first_step for span in spans]) <= 0)
    spans = spans[int(set_back.max(initial=-1)) + 1 :]
    # Slow steps that have a finding may have begun at any time, and pauses were there from the start.
    spans = _without_slow_steps(spans, slow_seconds, were_always=not has_slow_steps)
    # The typical one of a few uneven steps says little, and jumps where they are of two lengths.
    for size in (each for each in _BLOCKS_OF_STEPS if FEWEST_SPANS * each >= window_steps):
        rise = find_rise(_by_their_means(spans, size), FEWEST_SPANS * size)
        if rise and rise.fills_window and _is_beyond_luck(rise, spans, walls):
            return _sharpened(rise, spans, size)
    rise = find_rise(spans, window_steps, has_slow_steps=has_slow_steps)
    if rise is None:  # Where batches are sorted only long blocks show a rise, and one is reason for doubt.
        rise = find_rise(_by_their_means(spans, _BLOCKS_OF_STEPS[0]), 1)
        return replace(rise, fills_window=False) if rise and _is_beyond_luck(rise, spans, walls) else None
    has_recurred = _was_as_slow(walls, int((ledger.steps[usual] >= rise.first_step).sum()), rise.cost)
    return replace(rise, may_be_luck=has_recurred or not _is_beyond_luck(rise, spans, walls))


def find_rise(
    spans: Sequence[Span], window_steps: int, ledger: Ledger | None = None, *, has_slow_steps: bool = False
) -> Rise | None:
    """A rise of the latest steps above the slow end of the job's earlier ones.

    Slow steps that have a finding of their own are in the mean step, but are no part of the rise. The
    `ledger` is given only if its steps are even, so that single steps tell and slow spans are spells.
    """
    counts = list(itertools.accumulate(span.steps for span in reversed(spans)))
    start = len(spans) - 1 - int(np.searchsorted(counts, window_steps / 2))
    if start < FEWEST_SPANS:
        return None
    level = quantile(spans[start:], 0.5)
    start = _onset(spans, quantile(spans[:start], 0.1), level)
    start = _onset(spans, quantile(spans[:start], 0.5), level) if start else 0
    before, after = spans[:start], spans[start:]
    if len(before) < FEWEST_SPANS or not after:
        return None
    recent = after[-max(1 + int(np.searchsorted(counts, window_steps)), FEWEST_SPANS) :]
    steps, lasted = sum(span.steps for span in after), sum(span.seconds for span in after)
    before = _without_spells(before, steps) if ledger else before
    if not _is_above(recent, before, level, _typical):
        return None
    # The median flips where long and short steps alternate, so single steps or the mean must bear it out.
    # Pauses can hide a rise from the mean.
    is_shown = ledger and noise.is_mostly_positive(
        _walls_since(after[0].first_step, ledger) - _slow_end(before, _typical)
    )
    if not (is_shown or _is_above(recent, before, level, _mean)):
        return None
    fills_window = steps >= window_steps and len(after) >= FEWEST_SPANS
    # Where long and short steps alternate, the typical one can be above every mean, or below.
    highest = max(map(_mean, recent))
    now = min(quantile(recent, 0.5), highest)
    rise = Rise(after[0].first_step, quantile(before, 0.5), now, lasted, fills_window)
    # A few long spans that were a little slow can outweigh the short ones of a far larger rise.
    if (newest := min(*map(_typical, after[-2:]), highest)) - rise.after > max(
        rise.cost, noise.LEAST_SHARE * newest
    ):
        start = max(_onset(spans, rise.after, newest), start)
        lasted = sum(span.seconds for span in spans[start:])
        return Rise(spans[start].first_step, quantile(spans[:start], 0.5), newest, lasted, fills_window=False)
    # Spans get shorter when the pace changes, so most of them can be slow before most steps are.
    if not noise.costs_enough(rise.cost, rise.after):
        return None
    # What lifted the mean above the typical step before, such as logging, may still do so.
    lowest = min(map(_mean, recent[1:] or recent)) - max(quantile(before, 0.5, _mean) - rise.before, 0.0)
    return rise if has_slow_steps else replace(rise, after=max(rise.after, lowest))


def _is_uneven(walls: Floats, work: Floats) -> bool:
    """Whether neighbouring steps differ by enough to hide a finding, or batches differ in size."""
    if len(walls) < noise.FEWEST_STEPS:
        return False
    is_varied = bool(work.all()) and work_fit.is_varied(work[None], work[None] > 0)
    return is_varied or noise.is_uneven(walls, float(walls.mean()))


def _sharpened(rise: Rise, spans: Sequence[Span], size: int) -> Rise:
    """Date a rise of blocks by the spans inside them, and price it by the mean of the latest."""
    near = [span for span in spans if abs(span.first_step - rise.first_step) <= size]
    excess = [span.seconds - span.steps * (rise.before + rise.after) / 2 for span in near[:-1]]
    first_step = near[int(np.argmin([0.0, *itertools.accumulate(excess)]))].first_step
    since = _in_blocks([span for span in spans if span.first_step >= first_step], size)[-2 * FEWEST_SPANS :]
    return replace(rise, first_step=first_step, after=statistics.fmean(map(_mean, since)))


def _is_beyond_luck(rise: Rise, spans: Sequence[Span], walls: Floats) -> bool:
    """A few quick steps at the job's start, or a few slow ones now, can be chance."""
    steps, seconds = np.array([(span.steps, span.seconds) for span in spans]).T
    is_after = np.array([span.first_step >= rise.first_step for span in spans])
    before, after = (seconds[side].sum() / steps[side].sum() for side in (~is_after, is_after))
    error = np.diff(walls).std() * np.sqrt((1 / steps[is_after].sum() + 1 / steps[~is_after].sum()) / 2)
    return bool(min(rise.cost, after - before) > _ERRORS_OF_A_RISE * error)


def _was_as_slow(walls: Floats, latest: int, cost: float) -> bool:
    """Whether as many earlier steps in a row took about as long, as they do where batches are sorted."""
    if not 0 < latest < len(walls) / 2:
        return False
    means = np.convolve(walls, np.ones(latest) / latest, "valid")
    return bool(means[:-latest].max() > means[-1] - cost / 4)


def _without_slow_steps(
    spans: Sequence[Span], slow_seconds: Mapping[int, float], *, were_always: bool
) -> list[Span]:
    """Where the ledger may have forgotten some, those that `were_always` there came as often as lately."""
    steps = np.array(sorted(slow_seconds))
    lost = np.cumsum([0.0, *map(slow_seconds.__getitem__, steps)])
    calm = []
    if were_always and len(steps) > (known := MOST_SLOW // 2):
        gap, each = (steps[-1] - steps[-known - 1]) / known, (lost[-1] - lost[-known - 1]) / known
        old = [span for span in spans if span.first_step < steps[-known]]
        for span in _in_blocks(old, _GAPS_IN_A_BLOCK * gap):
            seconds = max(span.seconds - each * span.steps / gap, span.typical_seconds * span.steps)
            calm.append(span._replace(seconds=min(float(seconds), span.seconds)))
        spans = spans[len(old) :]
    for span in spans:
        first, end = np.searchsorted(steps, [span.first_step, span.first_step + span.steps])
        calm.append(span._replace(seconds=max(span.seconds - float(lost[end] - lost[first]), 1e-9)))
    return calm


def _by_their_means(spans: Sequence[Span], size: int) -> list[Span]:
    return [block._replace(typical_seconds=_mean(block)) for block in _in_blocks(spans, size)]


def _in_blocks(spans: Sequence[Span], size: float) -> list[Span]:
    """Spans of at least so many steps. Only their first steps, lengths and paces hold."""
    blocks, steps, seconds, typical = [], 0, 0.0, 0.0
    for span in reversed(spans):
        steps, seconds = steps + span.steps, seconds + span.seconds
        typical += span.steps * span.typical_seconds
        if steps >= size:
            blocks.append(span._replace(steps=steps, seconds=seconds, typical_seconds=typical / steps))
            steps, seconds, typical = 0, 0.0, 0.0
    return blocks[::-1]


def _without_spells(spans: Sequence[Span], lasted_steps: int) -> list[Span]:
    """These spans, less the slow spells that a rise has outlasted by far, and so is not another of."""
    in_a_spell = quantile(spans, 0.5) * (1 + noise.SLOWER_IN_A_SPELL)
    runs = (list(run) for _, run in itertools.groupby(spans, lambda span: _typical(span) > in_a_spell))
    return flat(
        run
        for run in runs
        if _typical(run[0]) <= in_a_spell or SLOW_FACTOR * sum(span.steps for span in run) > lasted_steps
    )


def _walls_since(step: int, ledger: Ledger) -> Floats:
    """Those of measured steps. The others were entered for being slow."""
    return np.asarray(ledger.times[(ledger.steps >= step) & (ledger.passes != ESTIMATED)].sum(1))


def _slow_end(spans: Sequence[Span], pace: Callable[[Span], float]) -> float:
    return min(quantile(spans, 0.8, pace), SLOW_FACTOR * quantile(spans, 0.5))


def _is_above(
    recent: Sequence[Span], before: Sequence[Span], level: float, pace: Callable[[Span], float]
) -> bool:
    series = np.array(list(map(pace, recent))) - _slow_end(before, pace)
    # A span that holds a pause is far higher still, which would pass for noise.
    most = max(2 * (level - quantile(before, 0.5)), min(series[-2:].min(), level), 0)
    return bool(noise.Noise().is_real(np.minimum(series, most), level))


def _onset(spans: Sequence[Span], usual: float, level: float) -> int:
    """The split with the least squares, if steps took one of these times before it and the other after."""
    middle = max((usual + level) / 2, level * (1 - 2 * noise.LEAST_SHARE))
    reach = max(level - middle, 0.0)
    gains = [span.steps * min(max(span.typical_seconds - middle, -reach), reach) for span in spans]
    return int(np.argmin([0.0, *itertools.accumulate(gains)]))


def _typical(span: Span) -> float:
    return span.typical_seconds


def _mean(span: Span) -> float:
    return span.seconds / span.steps


def quantile(spans: Sequence[Span], share: float, pace: Callable[[Span], float] = _typical) -> float:
    """A quantile over steps, not spans, so that a pause weighs as one step."""
    remaining = share * sum(span.steps for span in spans)
    for span in sorted(spans, key=pace):
        if (remaining := remaining - span.steps) <= 0:
            return pace(span)
    return statistics.fmean(map(pace, spans))
