"""The rhythm of the agent's thread: a heartbeat each second, and stack samples with and between them."""

import random
import time
from collections.abc import Callable
from typing import Protocol

_BEAT_SECONDS, _QUICK_BEAT_SECONDS = 1.0, 0.125


class Sampling(Protocol):
    @property
    def sample_seconds(self) -> float:
        """The mean gap that it wants between samples. It also gets one before each heartbeat."""

    def sample(self, late_seconds: float) -> None: ...


class Pulse:
    """Its gaps are uneven, so that samples cannot fall in step with the job."""

    def __init__(self, beat: Callable[[], object], sampling: Sampling | None = None) -> None:
        self._beat, self._sampling = beat, sampling
        self._random = random.Random().random
        self.quick_beats = 0
        """So many of the next heartbeats come sooner."""
        self.due = self._beat_at = time.monotonic()

    def tick(self, now: float, late_seconds: float) -> None:
        if sampling := self._sampling:
            sampling.sample(late_seconds)
        if now >= self._beat_at:
            self.quick_beats -= 1
            seconds = _QUICK_BEAT_SECONDS if self.quick_beats >= 0 else _BEAT_SECONDS
            self._beat_at = now + seconds * (0.875 + self._random() / 4)
            self._beat()
        self.due = self._beat_at
        if sampling:
            self.due = min(self.due, now + sampling.sample_seconds * (0.5 + self._random()))
