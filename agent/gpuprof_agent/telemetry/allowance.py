"""A bound on what watching a job closely can cost, however restless the job is.

It counts extras, of which each costs about 0.1% of a second: a page before its time, a second of close stack
samples, or a second of measuring more steps.
"""

import enum
from collections.abc import Callable

# A fifteenth of the budget for everything that is always on, and savings for seven close looks.
_EXTRAS_A_SECOND, _MOST_SAVED = 0.2, 315.0


class Need(enum.IntEnum):
    """Its value is how many extras it must leave, so that frequent small needs cannot starve a larger one."""

    SLOWDOWN = 0
    CHANGE_OF_PACE = 90
    DETAIL = 135


class Allowance:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._saved, self._counted_at = _MOST_SAVED, clock()

    def take(self, extras: float, need: Need) -> bool:
        """Spend that many if they are all there, and say whether they were."""
        now = self._clock()
        self._saved = min(self._saved + (now - self._counted_at) * _EXTRAS_A_SECOND, _MOST_SAVED)
        self._counted_at = now
        if extras > self._saved - need:
            return False
        self._saved -= extras
        return True
