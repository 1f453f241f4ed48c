"""Replace a function with one that ends a step when it returns."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from gpuprof_agent.import_hooks import after_import
from gpuprof_protos.errors import GpuprofError


def _before_torch() -> None:
    """A process that has not imported torch has nothing to profile."""


_end_step: Callable[[], None] = _before_torch


def wrap_function(module: Any, attributes: list[str], target: str) -> None:
    try:
        owner = functools.reduce(getattr, attributes[:-1], module)
        found = inspect.getattr_static(owner, attributes[-1])
    except AttributeError as error:
        raise GpuprofError(f"--step-on {target}: {module.__name__} has no {'.'.join(attributes)}") from error
    descriptor = type(found) if isinstance(found, staticmethod | classmethod) else None
    function = found.__func__ if descriptor else found
    if not inspect.isfunction(inspect.unwrap(function)) or inspect.isgeneratorfunction(function):
        raise GpuprofError(f"--step-on {target}: that is not a Python function that returns once per step")
    wrapper = _with_boundary(function)
    after_import("torch", lambda _: _connect(wrapper))
    setattr(owner, attributes[-1], descriptor(wrapper) if descriptor else wrapper)


def _with_boundary(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        _end_step()
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        result = await function(*args, **kwargs)
        _end_step()
        return result

    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


def _connect(wrapper: Callable[..., Any]) -> None:
    global _end_step
    from gpuprof_agent import torch_private
    from gpuprof_agent.sources import selection

    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    @torch_private.hidden_from_dynamo
    def end_step() -> None:
        selection.end_step(selection.FUNCTION)

    def end_step_unless_compiling() -> None:
        # Inside a caller's graph there can be no boundary, and breaking the graph could raise.
        if not is_compiling():
            end_step()

    for function in (wrapper, end_step_unless_compiling):
        torch_private.leave_frame_uncompiled(function.__code__)
    _end_step = end_step_unless_compiling
