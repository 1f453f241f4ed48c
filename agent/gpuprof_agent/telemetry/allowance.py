"""A bound on what watching a job closely can cost, however restless the job is.

It counts extras, of which each costs about 0.1% of a second: a page before its time, a second of close stack
samples, or a second of measuring more steps.
"""

from collections.abc import Callable

# A fifteenth of the budget for everything that is always on.
_EXTRAS_A_SECOND = 0.2
# Six close looks. Two are kept back, so that a noisy job still gets one when it really slows down.
_MOST_SAVED, _KEPT_BACK = 270.0, 90.0


class Allowance:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._saved, self._counted_at = _MOST_SAVED, clock()

    def take(self, extras: float, *, urgent: bool = False) -> bool:
        """Spend that many if they are all there, and say whether they were."""
        now = self._clock()
        self._saved = min(self._saved + (now - self._counted_at) * _EXTRAS_A_SECOND, _MOST_SAVED)
        self._counted_at = now
        if extras > self._saved - (0 if urgent else _KEPT_BACK):
            return False
        self._saved -= extras
        return True
