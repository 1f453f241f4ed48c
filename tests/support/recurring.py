"""A delay that recurs in a simulated job, and how well `diagnose` accounts for it."""

import random
import statistics
from dataclasses import dataclass

from tests.support.simulated import USUAL, diagnose, simulate

ALL, IN_TURN = "all", "in turn"
_QUIET_SECONDS = 20


@dataclass(frozen=True)
class Recurring:
    step_seconds: float
    seconds: float
    period: int
    phase: str = "input"
    who: int | str = 1
    ranks: int = 2
    lasted_seconds: float = 22
    spread: float = 0.0
    """By what share the length of one delay can differ from `seconds`."""
    seed: int = 0

    @property
    def culprits(self):
        return {ALL: [], IN_TURN: [0, 1]}.get(self.who, [self.who])

    def diagnose(self):
        """The diagnosis, and the true cost of the delay."""
        scale, onset = self.step_seconds / sum(USUAL.values()), round(_QUIET_SECONDS / self.step_seconds)
        since = round(self.lasted_seconds / (self.step_seconds + self.seconds / self.period))
        last, chance = onset + max(since, 4 * self.period + 3, 40), random.Random(self.seed)
        delays = {
            step: self.seconds * chance.uniform(1 - self.spread, 1 + self.spread)
            for step in range(onset + 1 + self.seed % self.period, last, self.period)
        }

        def extra(rank, step):
            is_late = self.who in (ALL, rank) or (self.who == IN_TURN and rank == step // self.period % 2)
            return {self.phase: delays.get(step, 0) * is_late / scale}

        reports = simulate(self.ranks, last, extra, scale=scale, seed=self.seed)
        return diagnose(reports), statistics.fmean(delays.values()) / self.period
