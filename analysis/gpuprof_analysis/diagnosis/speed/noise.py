"""The one test that every finding has to pass: it costs enough, and is beyond the noise."""

import statistics
from dataclasses import dataclass

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats

LEAST_SHARE = 0.05
"""Of a step. A smaller gain is seldom worth a change to a running job."""
SLOWER_IN_A_SPELL = 4 * LEAST_SHARE
"""Spells that fill a quarter of the steps must be this much slower to cost what a finding does."""
# Steps this short are mostly the interpreter's, and differ by as much with the state of the caches.
_LEAST_SECONDS = 0.001
SCHEDULER_SECONDS = 0.008
"""How long a thread can wait for a shared core."""
# A live job is looked at hundreds of times a day, and a false alarm costs more than a late one.
_CHANCE_OF_FALSE_ALARM, _CHANCE_IN_ONE_LOOK = 0.001, 0.01
# It takes about four delays to get past this, so hiccups seldom keep a job from being called healthy.
_CHANCE_OF_FALSE_DOUBT = 0.02
# A disturbance lasts for many steps, so noise is also judged among this many runs of steps. A fault then
# passes once it fills four of the five.
_BLOCKS = 5
FEWEST_STEPS = 2 * _BLOCKS
# A spread that is taken from a dozen runs of steps can be a third too low by luck.
_DOUBT_OF_RUNS = 1.5


@dataclass(frozen=True)
class Noise:
    """Judges series of the seconds lost in each step. Steps are along the last axis, and ranks before it."""

    one_look: bool = False
    """A recording is looked at once, and is too short to show whether something lasts."""
    is_lenient: bool = False
    """What passes only then is no finding, but is a reason not to call the job healthy."""

    def level(self, series: Floats) -> Floats:
        """The mean loss, since it began if that was within the window of a live job."""
        block = series.shape[-1] // _BLOCKS
        if self.one_look or not block:
            return np.asarray(series.mean(-1))
        oldest, since = series[..., :block].mean(-1), series[..., 2 * block :]
        # Where the loss varies from step to step, a block can also be low by luck.
        luck = 2 * since.std(-1) / np.sqrt(block)
        is_new = since.mean(-1) - oldest > np.maximum(since.mean(-1) / 4, luck)
        return np.asarray(np.where(is_new, since.mean(-1), series.mean(-1)))

    def is_real(
        self, series: Floats, step_seconds: float, *, chances: int = 1, allowance: float = 0.0
    ) -> Flags:
        """Whether the loss amounts to a finding.

        `chances` is how many such series could have passed by luck. `allowance` is a loss that has another
        explanation.
        """
        if not (is_large := costs_enough(self.level(series) - allowance, step_seconds)).any():
            return is_large
        if self.one_look and self.is_lenient:  # A few steps say little of the noise, so size alone counts.
            return costs_enough((self.level(series) - allowance) / 2, step_seconds)
        error, recurs = standard_error(series), np.True_
        if not self.is_lenient:  # A suspicion need not be shown to last.
            error = np.maximum(error, standard_error(_block_means(series)))
        if self.one_look and series.ndim > 1:
            # A rank that is late only now and then is uneven, so the others say what the noise is.
            error = np.sqrt(np.maximum((error**2).sum() - error**2, 0) / max(len(series) - 1, 1))
            # So do the steps in which it was early, which matters where the only other rank is the base.
            error = np.maximum(error, np.sqrt(2 * (np.minimum(series, 0) ** 2).mean(-1) / series.shape[-1]))
            recurs = costs_enough(series - allowance, step_seconds).sum(-1) >= min(2, series.shape[-1])
        chance = _CHANCE_IN_ONE_LOOK if self.one_look else _CHANCE_OF_FALSE_ALARM
        chance = _CHANCE_OF_FALSE_DOUBT if self.is_lenient else chance
        is_beyond = series.mean(-1) >= statistics.NormalDist().inv_cdf(1 - chance / chances) * error
        return np.asarray(is_large & is_beyond & recurs)


def is_mostly_positive(series: Floats) -> bool:
    """Whether more than half of the steps lose time, beyond chance. How much each loses plays no part."""
    odds = statistics.NormalDist().inv_cdf(1 - _CHANCE_OF_FALSE_ALARM)
    return bool(np.sign(series).sum() > odds * np.sqrt(len(series)))


def since_change(series: Floats) -> Floats:
    """The steps since the last clear change in their level."""
    while (count := len(series)) > FEWEST_STEPS and (spread := _spread_of_sums(series)):
        before = np.arange(1, count)
        sums = np.cumsum(series - series.mean())[:-1]
        scores = np.abs(sums) / np.sqrt(before * (count - before) / count) / spread
        scores[-FEWEST_STEPS:] = 0  # So few steps would say less than a longer run with a change in it.
        if scores.max() < statistics.NormalDist().inv_cdf(1 - _CHANCE_IN_ONE_LOOK / count):
            break
        series = series[int(scores.argmax()) + 1 :]
    return series


def _spread_of_sums(series: Floats) -> float:
    """What one step adds to the spread of a sum. A regular delay adds little, as all runs share it."""
    sums = np.convolve(series, np.ones(FEWEST_STEPS), "valid")
    if len(sums) < _BLOCKS * FEWEST_STEPS:
        return float(series.std())
    of_runs = np.sqrt(np.mean((sums[FEWEST_STEPS:] - sums[:-FEWEST_STEPS]) ** 2) / (2 * FEWEST_STEPS))
    return float(min(series.std(), _DOUBT_OF_RUNS * of_runs))


def is_uneven(walls: Floats, step_seconds: float) -> bool:
    """Whether neighbouring steps differ by enough to hide a finding. A change of pace alone does not."""
    return bool(costs_enough(float(np.abs(np.diff(walls)).mean()) / 2, step_seconds))


def has_begun(series: Floats, step_seconds: float) -> Flags:
    """Whether every one of the newest steps lost enough, so that a finding may be on its way."""
    return np.asarray(costs_enough(np.array_split(series, _BLOCKS, -1)[-1] / 2, step_seconds).all(-1))


def is_new(series: Floats) -> bool:
    """Whether the loss has begun within these steps: most of the newest have it, and the oldest do not."""
    oldest, *_, newest = np.array_split(series, _BLOCKS)
    return bool(max(oldest.mean(), 0) < np.median(newest) / 3)


def costs_enough(seconds: Floats | float, step_seconds: float) -> Flags:
    return np.asarray(np.asarray(seconds) >= max(LEAST_SHARE * step_seconds, _LEAST_SECONDS))


def _block_means(series: Floats) -> Floats:
    blocks = np.array_split(series, min(_BLOCKS, series.shape[-1]), -1)
    return np.stack([block.mean(-1) for block in blocks], -1)


def standard_error(series: Floats) -> Floats:
    count = series.shape[-1]
    return np.asarray(series.std(-1) / np.sqrt(max(count - 1, 1)))
