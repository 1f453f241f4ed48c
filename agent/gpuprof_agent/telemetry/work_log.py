"""The sizes that the job's batches have had, so that a slowdown can be told from a planned ramp."""

import math
from collections import deque

# Their mean is good to a few percent, even where batches vary by a quarter.
_STEPS_IN_A_BLOCK = 16
_LEAST_CHANGE, _ERRORS = 0.1, 4
_MOST_LEVELS = 12


class WorkLog:
    def __init__(self) -> None:
        self.levels: deque[tuple[int, float]] = deque(maxlen=_MOST_LEVELS)
        self._block: list[float] = []
        self._blocks_in_level = 0

    def add(self, step: int, work: float) -> None:
        self._block.append(work)
        if len(self._block) < _STEPS_IN_A_BLOCK:
            return
        block, self._block = self._block, []
        mean = sum(block) / len(block)
        error = math.dist(block, [mean] * len(block)) / len(block)
        since, level = self.levels[-1] if self.levels else (step, -math.inf)
        if abs(mean - level) > max(_LEAST_CHANGE * level, _ERRORS * error):
            self.levels.append((step, round(mean)))
            self._blocks_in_level = 1
        else:
            self._blocks_in_level += 1
            self.levels[-1] = since, round(level + (mean - level) / self._blocks_in_level, 1)
