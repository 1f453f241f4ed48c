"""How closely the agent watches its job: little while the job holds its pace, and more when that changes."""

import math

from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry.allowance import Allowance, Need

# So many steps in a row are seldom all this much slower, or faster, by chance. A smaller loss is no finding.
_STEPS_OF_A_CHANGE, _CHANGE = 6, 0.05
# A shared machine's speed wanders by less.
_SLOWDOWN = 0.15
# From a change of pace until diagnosis has named its cause.
_CLOSE_LOOK_SECONDS = 15.0
_EXTRAS_IN_A_CLOSE_SECOND, _EXTRAS_IN_A_SECOND_OF_MEASURING = 3, 2
CLOSE_SAMPLE_SECONDS, _SPARE_SAMPLE_SECONDS = 0.2, 0.4
# Less than this on one page is a hiccup, and a longer delay always holds a heartbeat's sample.
LEAST_DELAY_SECONDS, _MOST_DELAY_SECONDS = 0.1, 1.25
# A delay that costs 5% of the time comes again within twenty times its length.
_LENGTHS_UNTIL_A_DELAY_RECURS = 25


class Attention:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._allowance = Allowance(steps.now)
        self._close_until = self._measuring_until = 0.0
        self.is_close = self.measures_closely = True
        """In a close look each heartbeat publishes. Measuring closely means more steps and more samples."""
        self.has_time_to_spare = False
        """Measuring steps takes little of its share of the time, so stack samples can have the rest."""
        self.sample_seconds = CLOSE_SAMPLE_SECONDS
        """The mean gap between stack samples, if that of the heartbeats is too long."""

    def follow_pace(self, typical_seconds: float) -> None:
        """Begin a close look if the latest steps differ from the typical one, or end one that is over."""
        steps = self._steps
        now, timed = steps.now(), steps.timed
        latest = steps.durations(timed - _STEPS_OF_A_CHANGE, timed)
        until = now + _CLOSE_LOOK_SECONDS
        if not (typical_seconds and latest):
            self._close_until = until
        elif min(latest) > (1 + _CHANGE) * typical_seconds or max(latest) < (1 - _CHANGE) * typical_seconds:
            added = until - max(now, self._close_until)
            need = Need.SLOWDOWN if min(latest) > (1 + _SLOWDOWN) * typical_seconds else Need.CHANGE_OF_PACE
            if self._allowance.take(_EXTRAS_IN_A_CLOSE_SECOND * added, need):
                self._close_until = until
        self.is_close = now < self._close_until
        self.measures_closely = self.is_close or now < self._measuring_until
        if self.measures_closely:
            self.sample_seconds = CLOSE_SAMPLE_SECONDS
        else:
            self.sample_seconds = _SPARE_SAMPLE_SECONDS if self.has_time_to_spare else math.inf

    def expect_again(self, delays: list[float]) -> None:
        """Measure closely for as long as these could take to recur, so that the next have a cause."""
        if (lost := sum(each for each in delays if each <= _MOST_DELAY_SECONDS)) >= LEAST_DELAY_SECONDS:
            now = self._steps.now()
            until = now + _LENGTHS_UNTIL_A_DELAY_RECURS * min(lost, _MOST_DELAY_SECONDS)
            added = until - max(now, self._measuring_until, self._close_until)
            if added > 0 and self._allowance.take(_EXTRAS_IN_A_SECOND_OF_MEASURING * added, Need.DETAIL):
                self._measuring_until, self.sample_seconds = until, CLOSE_SAMPLE_SECONDS

    def affords_page(self) -> bool:
        """Whether this heartbeat may publish details that could wait for the next page."""
        return self._allowance.take(1, Need.DETAIL)
