"""Tie step numbers to counts of collectives, which are the same on all members of a process group."""

import bisect
import math
import time
from collections import deque

from gpuprof_agent.runtime import torch_private
from gpuprof_agent.steps.steps import NEVER
from gpuprof_agent.telemetry.phases import probes
from gpuprof_agent.telemetry.signal import Signal, Training
from gpuprof_protos.formats.page import Draft

# Enough to link all ranks of a mesh of three dimensions.
_MOST_GROUPS = 3
# Pages are published up to five seconds apart, and must have a milestone in common.
_SPACING_SECONDS, _LATEST_KEPT = 1.0, 10
# A new agent's come sooner, since `attach` waits for them. It keeps more, to reach as far back as the others.
_SPACING_AS_SHARE_OF_AGE, _KEPT_WHILE_NEW = 1 / 8, 32
_NEW_SECONDS = _SPACING_SECONDS * (1 / _SPACING_AS_SHARE_OF_AGE + _LATEST_KEPT)
# A count that jumps, as under DDP's `join`, passes a milestone unseen. Steps this long then get a look at
# every boundary, for so many steps.
_DENSE_SECONDS, _STEPS_AFTER_A_MISS = 0.1, 256
_SLOW_STEPS_MARKED = 20
_SECONDS_BETWEEN_SURVEYS = 15.0


class _Track:
    """Follows one group. All its members mark the first boundary past each round count of collectives."""

    def __init__(self, boundary: int, collectives: int) -> None:
        self.boundary, self.collectives = boundary, collectives
        self.rate = 0.0
        self.careful_until = self._next_round = 0
        self.round: deque[tuple[int, int]] = deque(maxlen=_KEPT_WHILE_NEW)
        self.recent: deque[tuple[int, int]] = deque(maxlen=64)

    def look(self, boundary: int, collectives: int, number: int, steps_apart: float) -> int:
        """Note a boundary. Returns after how many more to look again."""
        before, gap, rate = self.collectives, boundary - self.boundary, self.rate
        self.boundary, self.collectives, self.rate = boundary, collectives, (collectives - before) / gap
        if self.rate < 1:  # Its count does not tell steps apart.
            return NEVER
        # A power of two, so that ranks which choose differently still have some in common.
        spacing: int = 2 ** math.ceil(math.log2(self.rate * max(steps_apart, 1)))
        if gap == 1:
            self.recent.append((collectives, number))
            if before // spacing != collectives // spacing:
                self.round.append((collectives, number))
        elif collectives >= self._next_round:
            self.careful_until = boundary + _STEPS_AFTER_A_MISS
        self._next_round = collectives - collectives % spacing + spacing
        # It stops short where steps differ in their collectives.
        reach = 1 if self.rate == rate and boundary >= self.careful_until else 0.8
        return max(1, int(reach * (self._next_round - 1 - collectives) / self.rate))


class Milestones(Signal):
    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._tracks: dict[str, _Track] = {}
        self._followed: list[str] = []
        self._marked: dict[int, list[tuple[int, int]]] = {}
        self._began_at = self._surveyed_at = time.monotonic()
        self._looks_to_survey = 3
        self._step_seconds, self._fresh_starts = 0.0, 0
        self._published, self._offset = self._numbering(), 0
        self._chore = self._chores.add("milestones", self._look)

    def has_news(self, typical_seconds: float) -> bool:
        return self._published != self._numbering() or time.monotonic() - self._began_at < _NEW_SECONDS

    def has_details(self, typical_seconds: float) -> bool:
        # A job that numbers its steps by the tokens that it has seen changes this in every step.
        return self._offset != self._steps.number_of(0)

    def _numbering(self) -> tuple[str, int, int]:
        return self._steps.numbering, self._steps.shifted_by, self._steps.fresh_starts

    def fill(self, draft: Draft) -> None:
        steps, self._step_seconds, self._published = self._steps, draft.typical_seconds, self._numbering()
        self._offset = steps.number_of(0)
        if self._fresh_starts != steps.fresh_starts:
            self._followed = []
            self._chore.hurry()
        if probes.in_group and time.monotonic() - self._surveyed_at > _SECONDS_BETWEEN_SURVEYS:
            self._looks_to_survey, self._surveyed_at = 2, time.monotonic()
            self._chore.hurry()
        tracks = {name: track for name in self._followed if (track := self._tracks.get(name))}
        kept = _KEPT_WHILE_NEW if time.monotonic() - self._began_at < _NEW_SECONDS else _LATEST_KEPT
        steps.milestones = {name: list(track.round.copy())[-kept:] for name, track in tracks.items()}
        draft.stats.numbering = steps.numbering
        draft.stats.milestones = {name: self._shifted(each) for name, each in steps.milestones.items()}
        for name, track in list(tracks.items())[:1]:
            marks = self._around(draft.slow_steps[-_SLOW_STEPS_MARKED:], list(track.recent.copy()))
            draft.notes.milestones = {name: self._shifted(sorted({*marks, *steps.milestones[name]}))}

    def _shifted(self, milestones: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(collectives, number + self._steps.shifted_by) for collectives, number in milestones]

    def _around(self, slow_steps: list[int], recent: list[tuple[int, int]]) -> list[tuple[int, int]]:
        self._marked = {step: self._marked.get(step, []) for step in slow_steps}
        for step, marks in self._marked.items():
            if len(marks) < 2:
                after = bisect.bisect_left(recent, step - self._steps.shifted_by, key=lambda each: each[1])
                marks[:] = recent[max(0, after - 1) : after + 1]
        return [mark for marks in self._marked.values() for mark in marks]

    def _look(self) -> int:
        # Gloo counts sends and receives too, and only the probes see those.
        if not (probes.in_group and probes.installed):
            return NEVER
        if self._fresh_starts != self._steps.fresh_starts:
            self._tracks, self._began_at, self._looks_to_survey = {}, time.monotonic(), 3
            self._fresh_starts = self._steps.fresh_starts
        steps, wanted = self._steps, None if self._looks_to_survey else self._followed
        seconds = self._step_seconds or steps.ended_at(steps.count) - steps.ended_at(steps.count - 1)
        apart = min(_SPACING_SECONDS, (time.monotonic() - self._began_at) * _SPACING_AS_SHARE_OF_AGE)
        waits = {}
        for name, collectives in torch_private.collective_counts(wanted).items():
            if track := self._tracks.get(name):
                number = steps.number - steps.shifted_by
                waits[name] = track.look(steps.count, collectives, number, apart / max(seconds, 1e-6))
            else:
                self._tracks[name] = _Track(steps.count, collectives)
        usable = (name for name, wait in waits.items() if wait != NEVER and name not in probes.exchanges_in)
        self._followed = list(usable)[:_MOST_GROUPS]
        if self._looks_to_survey:
            self._looks_to_survey -= 1
            return 1
        soonest = min((waits[name] for name in self._followed), default=NEVER)
        has_missed = any(self._tracks[name].careful_until > steps.count for name in self._followed)
        return 1 if has_missed and seconds >= _DENSE_SECONDS else soonest
