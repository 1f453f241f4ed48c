"""The Python client. `gpuprof-ctl` is a thin layer over it."""

import contextlib
import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from gpuprof_client.connection import in_process_node, local_node
from gpuprof_client.copying import check_writable, copy_capture
from gpuprof_client.results import Capture, RankInfo, located, rank_info
from gpuprof_daemon.coordinator import Coordinator
from gpuprof_daemon.planning import CaptureSpec
from gpuprof_daemon.rank_progress import poll_interval
from gpuprof_protos.errors import GpuprofError, NotFoundError, UsageError
from gpuprof_protos.manifest import CaptureOptions
from gpuprof_protos.names import new_capture_id
from gpuprof_protos.ranks import parse_ranks

log = logging.getLogger("gpuprof")

OnProgress = Callable[[Capture], object]


class Client:
    """Methods raise GpuprofError when nothing was captured. What became of each rank is in the result."""

    def __init__(self) -> None:
        # Reading its own page would drop the lock that shows the rank to be alive.
        if getattr(sys.modules.get("gpuprof_agent.lifecycle"), "agent", None):
            raise GpuprofError("the client cannot be used inside a rank; run gpuprof-ctl as a subprocess")
        self._resources = contextlib.ExitStack()

    @functools.cached_property
    def _coordinator(self) -> Coordinator:
        return Coordinator([local_node(self._resources)])

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def list_ranks(self, job: str | None = None) -> list[RankInfo]:
        # The daemon would read the same pages, and importing gRPC to ask it would take longer.
        replies = Coordinator([in_process_node()]).list_ranks()
        _warn(warning for reply in replies for warning in reply.warnings)
        return [rank_info(rank) for reply in replies for rank in reply.ranks if job in (None, rank.job_id)]

    def capture(
        self,
        *,
        job: str | None = None,
        ranks: Iterable[int] | str | None = None,
        steps: int | None = None,
        duration_seconds: float | None = None,
        at_step: int | None = None,
        options: CaptureOptions | None = None,
        output: str | os.PathLike[str] | None = None,
        wait: bool = True,
        on_progress: OnProgress | None = None,
    ) -> Capture:
        """Record `steps` steps on `ranks` (by default all). KeyboardInterrupt cancels the capture."""
        chosen = parse_ranks(ranks) if isinstance(ranks, str) else None if ranks is None else list(ranks)
        spec = CaptureSpec(job, chosen, steps, duration_seconds, at_step, options or CaptureOptions())
        spec.check()
        if output is not None and not wait:
            raise UsageError(
                "with --no-wait there is nothing to copy yet; give -o to `gpuprof-ctl fetch` later"
            )
        if output is not None:
            check_writable(_absolute(output))
        capture_id = new_capture_id()
        try:
            self._coordinator.start(capture_id, spec)
            capture = self.wait(capture_id, on_progress) if wait else self.get(capture_id)
        except KeyboardInterrupt:
            with contextlib.suppress(NotFoundError):
                cancelled = self.cancel(capture_id)
                if on_progress:
                    on_progress(cancelled)
            raise
        return capture if output is None or capture.waits_for_exit else self.fetch(capture_id, output)

    def get(self, capture_id: str) -> Capture:
        return located(self._coordinator.parts(capture_id))

    def wait(self, capture_id: str, on_progress: OnProgress | None = None) -> Capture:
        """The capture's own timeout bounds this."""
        began = time.monotonic()
        while True:
            capture = self.get(capture_id)
            if on_progress:
                on_progress(capture)
            if capture.finished or capture.waits_for_exit:
                return capture
            time.sleep(poll_interval(time.monotonic() - began))

    def captures(self, job: str | None = None) -> list[Capture]:
        """Oldest first."""
        stored, warnings = self._coordinator.list_captures()
        _warn(warnings)
        return [located(parts) for parts in stored if job in (None, parts[0].manifest.job_id)]

    def fetch(
        self, capture_id: str, output: str | os.PathLike[str], on_progress: OnProgress | None = None
    ) -> Capture:
        """Wait for the capture, and copy it to a directory of its own under `output`."""
        check_writable(_absolute(output))
        if self.wait(capture_id, on_progress).waits_for_exit:
            raise GpuprofError(f"capture {capture_id} has no files until its job ends; fetch it then")
        parts = self._coordinator.parts(capture_id)
        return located(parts, copy_capture(capture_id, parts, _absolute(output)))

    def cancel(self, capture_id: str) -> Capture:
        """Ranks that have already saved their traces keep them."""
        self._coordinator.cancel(capture_id)
        return self.wait(capture_id)


def _absolute(path: str | os.PathLike[str]) -> Path:
    try:
        return Path(os.path.abspath(os.path.expanduser(path)))
    except FileNotFoundError:
        raise GpuprofError(
            f"cannot write to {path}: the working directory is gone; give -o a full path"
        ) from None


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
