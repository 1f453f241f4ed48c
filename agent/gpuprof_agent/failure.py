"""What happens when the agent or one of its signals fails: it says so once and turns off. The job goes on."""

import contextlib
import functools
import itertools
import logging
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ParamSpec, TypeVar

from gpuprof_protos.errors import GpuprofError
from gpuprof_protos.text.names import printable

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

OUR_FILES = os.path.dirname(__file__) + os.sep

log = logging.getLogger("gpuprof")

# Of a failed signal's error. Those of all signals must fit in the page together.
_MOST_CHARACTERS_IN_PAGE = 100

off_reason = ""
failed_signals: dict[str, str] = {}
on_turn_off: Callable[[], None] | None = None


def guarded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """Wrap code of ours that the job's threads run, so that its errors turn the agent off instead."""

    @functools.wraps(function)
    def guard(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            turn_off(error)
            return None

    return guard


def turn_off(error: Exception) -> None:
    global off_reason
    if raised_by_signal_handler(error):
        raise error
    if off_reason:
        return
    off_reason = _describe(error)[:500]
    log.warning("gpuprof: the agent is off, and the job goes on without it: %s", off_reason)
    if on_turn_off:
        with contextlib.suppress(Exception):
            on_turn_off()


def guarded_as_signal(name: str, function: Callable[..., Result]) -> Callable[..., Result | None]:
    """Wrap a live signal's work, so that its errors cost only that signal. It then runs no more."""

    def guard(*args: object) -> Result | None:
        try:
            return None if name in failed_signals else function(*args)
        except Exception as error:
            lose_signal(name, error)
            return None

    return guard


def lose_signal(name: str, error: Exception) -> None:
    if raised_by_signal_handler(error):
        raise error
    if name not in failed_signals:
        failed_signals[name] = printable(_describe(error))[:_MOST_CHARACTERS_IN_PAGE]
        log.warning("gpuprof: its %s signal is off, and the rest goes on: %s", name, _describe(error)[:500])


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress these errors on one of the job's threads, unless its own signal handler raised them."""
    try:
        yield
    except kinds as error:
        if raised_by_signal_handler(error):
            raise


def drop_our_frames(error: BaseException) -> None:
    """Take our wrappers out of the traceback of a job's error that is passing through them.

    Follow it with a bare `raise`, which adds no frame. Python 3.10 puts the old traceback back.
    """
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(OUR_FILES):
        trace = trace.tb_next
    error.__traceback__ = trace


def raised_by_signal_handler(error: BaseException) -> bool:
    """Whether the error belongs to the job, whose signal handlers can run in the middle of our code."""
    handlers = {code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_code in handlers or _was_passed(frame, interrupted)
        for interrupted, frame in itertools.pairwise(frames)
    )


def _was_passed(frame: FrameType, interrupted: FrameType) -> bool:
    """Recognise a handler that has removed itself by its arguments, a signal and the interrupted frame."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]
    return any(
        isinstance(first, int) and second is interrupted for first, second in itertools.pairwise(values)
    )


def code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not hasattr(handler, "__code__") and callable(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _describe(error: Exception) -> str:
    if isinstance(error, GpuprofError):
        return str(error)
    origin = "".join(
        f" (at {at.filename}:{at.lineno})" for at in traceback.extract_tb(error.__traceback__)[-1:]
    )
    return f"{type(error).__name__}: {error}{origin}"
