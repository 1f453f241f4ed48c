"""Predict what stopping will cost, so that a window can end before it costs too much.

The profiler cannot be asked how many events it holds, but they sit on the heap, and both the stall and
the peak memory of stopping are close to proportional to their size there.
"""

import operator
import statistics
import time
from collections import deque
from collections.abc import Callable
from threading import get_native_id

from gpuprof_agent.cpu_delay import scheduling_seconds
from gpuprof_agent.profiler import heap
from gpuprof_protos.agent_messages import WindowRequest
from gpuprof_protos.units import format_bytes, format_seconds

# Per byte of recorded events: (seconds of stall, bytes at the peak). On a 2-core x86 VM plain windows
# measured 27-36 ns and 6 bytes, and windows with shapes, stacks or memory 29-61 ns and up to 10 bytes.
_PLAIN_COST = (55e-9, 7.0)
_DETAILED_COST = (90e-9, 12.0)
_MARGIN = 1.5
_SMALLEST_LESSON_BYTES = 4 << 20
_SHORTEST_INTERVAL_SECONDS = 0.002
_MOST_TIME_SPENT_MEASURING = 0.02

# What this process's last window of each kind really cost, which catches a slow CPU or disk.
_measured_seconds_per_byte: dict[bool, float] = {}


class Budget:
    def __init__(self, request: WindowRequest, growth: Callable[[], int] | None = None) -> None:
        self._request = request
        self._detailed = request.shapes or request.stacks or request.memory
        self._scheduling_at_start = scheduling_seconds(get_native_id())
        self._slowdown = 1.0
        self._growth = growth or heap.Growth()
        self._bytes_per_step: deque[float] = deque(maxlen=31)
        self._typical_step_bytes = 0.0
        self._steps = self._sampled_steps = self._sampled_bytes = 0
        self._estimate = 0.0
        self._grown_within_step = 0
        self._next_sample_at = 0.0

    def after_step(self) -> str:
        """Why there must not be another step, or an empty string."""
        self._steps += 1
        self._estimate += self._typical_step_bytes
        if time.monotonic() >= self._next_sample_at:
            self._sample()
        limit = self._limit_passed_by(self._estimate + self._typical_step_bytes)
        return limit and f"one more step could have passed {limit}; raise it, or use --light"

    def within_step(self) -> str:
        """Why a step must not be recorded any further. Called about once a second."""
        grown = self._growth()
        limit = self._limit_passed_by(2 * grown - max(self._grown_within_step, self._sampled_bytes))
        self._grown_within_step = grown
        return limit and f"the next step, far longer than the others, could have passed {limit}"

    def _limit_passed_by(self, expected: float) -> str:
        seconds_per_byte, peak_per_byte = _DETAILED_COST if self._detailed else _PLAIN_COST
        seconds_per_byte = max(
            seconds_per_byte * self._slowdown, _MARGIN * _measured_seconds_per_byte.get(self._detailed, 0)
        )
        if expected * seconds_per_byte > self._request.max_stall_seconds:
            return f"--max-stall ({format_seconds(self._request.max_stall_seconds)})"
        if expected * peak_per_byte > self._request.max_memory_bytes:
            return f"--max-memory ({format_bytes(self._request.max_memory_bytes)})"
        return ""

    def learn(self, stall_seconds: float) -> None:
        if self._estimate >= _SMALLEST_LESSON_BYTES and not self._grown_within_step:
            _measured_seconds_per_byte[self._detailed] = stall_seconds / self._estimate

    def _sample(self) -> None:
        began = time.monotonic()
        grown = self._growth()
        self._bytes_per_step.append((grown - self._sampled_bytes) / (self._steps - self._sampled_steps))
        self._typical_step_bytes = max(0.0, statistics.median(self._bytes_per_step))
        # The job allocates and frees too. A rise counts once two samples show it, and a fall cannot take
        # the estimate below what typical steps add up to.
        confirmed = min(
            grown, self._sampled_bytes + self._typical_step_bytes * (self._steps - self._sampled_steps)
        )
        self._estimate = max(confirmed, self._typical_step_bytes * self._steps)
        self._sampled_steps, self._sampled_bytes = self._steps, grown
        # On a crowded machine the stall is longer.
        running, waiting = map(operator.sub, scheduling_seconds(get_native_id()), self._scheduling_at_start)
        self._slowdown = 1 + min(waiting / running, 8) if running > 0 else 1.0
        now = time.monotonic()
        self._next_sample_at = now + max(
            _SHORTEST_INTERVAL_SECONDS, (now - began) / _MOST_TIME_SPENT_MEASURING
        )
