"""The interface of a live signal: something that a rank measures all the time and publishes in its page."""

import abc
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry.attention import Attention
from gpuprof_protos.formats.page import Draft


@dataclass(frozen=True)
class Training:
    """What a signal may know of the job."""

    steps: Steps
    chores: Chores
    attention: Attention
    is_capturing: Callable[[], bool]
    token: str = ""
    """It names the rank's files."""


class Signal(abc.ABC):
    """One live signal. If it raises, here or in one of its chores, it alone is switched off."""

    on_every_beat = False
    """Whether `fill` must also run on the heartbeats that publish nothing, as for a series of readings."""

    def __init__(self, training: Training) -> None:
        self._steps, self._chores, self._attention = training.steps, training.chores, training.attention

    @abc.abstractmethod
    def fill(self, draft: Draft) -> None:
        """Set this signal's fields, on each heartbeat that publishes the page.

        It runs on the agent's thread, so it must leave to a chore whatever can wait for the device or for a
        lock of torch's.
        """

    def has_news(self, typical_seconds: float) -> bool:
        """Whether this heartbeat must publish the page. In a steady job only every fifth one does."""
        return False

    def has_details(self, typical_seconds: float) -> bool:
        """Whether it has news that is worth a page if the rank can afford one, but that can wait."""
        return False

    def sample(self, late_seconds: float) -> None:  # noqa: B027
        """Take a quick look, up to six times a second. The agent's thread had waited so long for the GIL."""

    def stop(self) -> None:  # noqa: B027
        """Undo what it has put into the job, after a failure. It may be called many times."""


def wall_time(monotonic_seconds: float) -> float:
    return monotonic_seconds + time.time() - time.monotonic()
