"""Gather the live signals into the rank's page."""

import contextlib
import importlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpuprof_agent import failure
from gpuprof_agent.steps.chores import Chores
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry import latest_notes
from gpuprof_agent.telemetry.attention import Attention
from gpuprof_agent.telemetry.page_writer import PageWriter
from gpuprof_agent.telemetry.signal import Signal, Training
from gpuprof_protos.formats import page
from gpuprof_protos.formats.manifest import RECORDING, SAVING

# A window prepares two steps early, and its stall falls into the step after it.
_CAPTURE_MARGIN_STEPS = 2
# Publishing costs more than the rest of a heartbeat, and five seconds delay no finding beyond its time.
_BEATS_A_STEADY_PAGE = 5


class Publisher:
    def __init__(self, steps: Steps, chores: Chores, writer: PageWriter, token: str = "") -> None:
        self._steps = steps
        self._page = writer
        self._capturing = False
        self._captured: deque[tuple[int, int]] = deque(maxlen=8)
        self.latest = page.Draft()
        self._beats_to_skip = 0
        self._signals: dict[str, Signal] = {}
        self._attention = Attention(steps)
        training = Training(steps, chores, self._attention, lambda: self._capturing, token)
        for name in page.SIGNALS:
            try:
                module = importlib.import_module(f"gpuprof_agent.telemetry.signals.{name}")
                self._signals[name] = getattr(module, name.title().replace("_", ""))(training)
            except Exception as error:
                failure.lose_signal(name, error)
        self._samplers, self._watchers = self._guarded("sample"), self._guarded("has_news")
        self._detail_watchers = self._guarded("has_details")
        self._readers = [
            failure.guarded_as_signal(name, signal.fill)
            for name, signal in self._signals.items()
            if signal.on_every_beat
        ]
        self._unpublished = page.Draft()

    def _guarded(self, method: str) -> list[Callable[..., Any]]:
        """That method of each signal that has one of its own."""
        return [
            failure.guarded_as_signal(name, getattr(signal, method))
            for name, signal in self._signals.items()
            if getattr(type(signal), method) is not getattr(Signal, method)
        ]

    def note_window(self, status: page.WindowStatus) -> None:
        """Remember which steps a capture slowed, so that diagnosis leaves them out."""
        capturing, number = status.phase in (RECORDING, SAVING), self._steps.number
        if capturing and not self._capturing:
            self._captured.append((number - _CAPTURE_MARGIN_STEPS, page.OPEN_ENDED))
        elif self._capturing and not capturing:
            self._captured[-1] = (self._captured[-1][0], number + _CAPTURE_MARGIN_STEPS)
        self._capturing = capturing

    @property
    def sample_seconds(self) -> float:
        return self._attention.sample_seconds

    def sample(self, late_seconds: float) -> None:
        for sample in self._samplers:
            sample(late_seconds)

    def beat(self) -> None:
        """Publish the page if it is due or there is news, and otherwise only show that the agent runs."""
        # Signals keep watch when they are asked, so all are, even when the page is due.
        details = [watch(self.latest.typical_seconds) for watch in self._detail_watchers]
        if self._has_news() or not self._beats_to_skip or (any(details) and self._attention.affords_page()):
            self.publish()
        else:
            self._beats_to_skip -= 1
            self._take_readings()
            self._page.write_heartbeat()

    def publish(self) -> None:
        self._beats_to_skip, self._unpublished = _BEATS_A_STEADY_PAGE - 1, page.Draft()
        try:
            self._page.write(self._gather(check_each=False))
        except Exception:  # Some signal's value does not fit in the page.
            self._page.write(self._gather(check_each=True))

    def publish_off(self) -> None:
        self.latest = page.Draft(page.Stats(off_reason=failure.off_reason), self.latest.vitals)
        self._page.write(self.latest)

    def publish_end(self) -> None:
        self._page.write(page.Draft(self.latest.stats, replace(self.latest.vitals, ended=True, stall=None)))

    def _has_news(self) -> bool:
        latest = self.latest
        self._attention.follow_pace(latest.typical_seconds)
        has_news = self._attention.is_close or self._capturing
        for watch in self._watchers:
            has_news = watch(latest.typical_seconds) or has_news
        return (
            has_news
            or list(self._captured) != latest.vitals.captured_steps
            or failure.failed_signals != latest.stats.failed_signals
        )

    def _take_readings(self) -> None:
        self._unpublished.vitals.captured_steps = self.latest.vitals.captured_steps
        for fill in self._readers:
            fill(self._unpublished)

    def _gather(self, *, check_each: bool) -> page.Draft:
        draft = page.Draft(typical_seconds=self._steps.typical_seconds())
        draft.stats.failed_signals = failure.failed_signals.copy()
        draft.vitals.captured_steps = list(self._captured)
        for name, signal in self._signals.items():
            if name in draft.stats.failed_signals:
                with contextlib.suppress(Exception):
                    signal.stop()
                continue
            try:
                signal.fill(draft)
                if check_each:
                    draft.encode()
            except Exception as error:
                failure.lose_signal(name, error)
                return self._gather(check_each=check_each)  # Without what it had half written.
        self.latest = latest_notes.draft = draft
        return draft
