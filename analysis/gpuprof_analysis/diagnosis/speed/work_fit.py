"""Fit time to work, to say how much of a difference between steps and ranks their batches explain.

Arrays are by rank, then by step. `known` marks the steps whose work was seen.
"""

import numpy as np

from gpuprof_analysis.diagnosis.speed.ledger import Flags, Floats

_ERRORS = 3


def is_varied(work: Floats, known: Flags) -> bool:
    """Whether a rank's batches differ in size from step to step."""
    return _is_large(_from_own_mean(work, known), work, known)


def explained_by(work: Floats, seconds: Floats, known: Flags) -> Floats:
    """The seconds beyond those of the mean work.

    Time follows work, or its square if that halves the error, as with attention over long samples.
    """
    straight, squared = (_fit(each, seconds, known) for each in (work, work**2))

    def error(explained: Floats) -> float:
        return float(np.ma.masked_array(seconds - explained, ~known).var(1).sum())

    return squared if error(squared) < error(straight) / 2 else straight


def _fit(work: Floats, seconds: Floats, known: Flags) -> Floats:
    """A slope is surest within each rank, where the machine is the same.

    But where ranks differ by more than each one's steps do, a small error in it would make the lighter ranks
    look slow. So between ranks the slope may bend towards their own times, by as much as it is in doubt.
    """
    mean_work, mean_seconds = (_own_mean(each, known) for each in (work, seconds))
    spread, apart = _from_own_mean(work, known), mean_work - work[known].mean()
    slope, error = _slope_within_ranks(spread, seconds - mean_seconds, work, known)
    between = slope
    if (variance := mean_work.var()) > 0:
        reach = np.sqrt(variance / (spread[known] ** 2).mean()) if slope else 0.0
        doubt, proportional = _ERRORS * error + slope * reach / 2, (mean_seconds / mean_work).min()
        by_ranks = ((mean_work - mean_work.mean()) * mean_seconds).mean() / variance
        between = np.clip(by_ranks, max(slope - doubt, 0), min(slope + doubt, max(slope, proportional)))
    return np.asarray((slope * spread + between * apart) * known)


def _slope_within_ranks(spread: Floats, seconds: Floats, work: Floats, known: Flags) -> tuple[float, float]:
    """The slope and its standard error. A whole job can drift, so a step's other ranks are the best base."""
    beside_others = [_from_own_mean(each.T, known.T).T for each in (spread, seconds)]
    for varied, times in (beside_others, (spread, seconds * known)):
        if _is_large(varied, work, known):
            slope = float((varied * times).sum() / (squares := (varied**2).sum()))
            return max(0.0, slope), float((times - slope * varied)[known].std() / np.sqrt(squares))
    return 0.0, np.inf


def _own_mean(values: Floats, known: Flags) -> Floats:
    counts = np.maximum(known.sum(1, keepdims=True), 1)
    return np.asarray((values * known).sum(1, dtype=float, keepdims=True) / counts)


def _from_own_mean(values: Floats, known: Flags) -> Floats:
    return np.asarray((values - _own_mean(values, known)) * known)


def _is_large(spread: Floats, work: Floats, known: Flags) -> bool:
    return bool((spread**2).sum() > known.sum() * (0.01 * work[known].mean()) ** 2)
