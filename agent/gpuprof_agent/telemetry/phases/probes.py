"""Wrappers at the places where torch goes from phase to phase."""

import functools
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from gpuprof_agent import failure
from gpuprof_agent.runtime import gc_clock, torch_private
from gpuprof_agent.telemetry.phases import batches, model
from gpuprof_agent.telemetry.phases.timeline import Timeline, Waits
from gpuprof_agent.telemetry.phases.torch_private import (
    HOOK_KEY,
    Replacement,
    before_each_save,
    before_final_callbacks,
    global_rank,
    group_name,
    replacements,
    wrap_ddp_start,
)
from gpuprof_protos.formats.vitals import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, PHASES_VARIABLE, WAIT
from gpuprof_protos.text.units import OFF_WORDS

Wrapped = Callable[..., Any]

installed = False
timeline: Timeline | None = None
calls = 0
"""Of the wrappers that are in place: signs of life between steps."""
in_group = False
exchanges_in: set[str] = set()
"""The names of the process groups in which it has been seen to send or receive."""
saves: deque[float] = deque(maxlen=64)
"""When `torch.save` was last called, on the monotonic clock."""

_is_compiling = torch.compiler.is_dynamo_compiling
_replacements: list[Replacement] = []
_are_in = False
_model_inputs_count = False
"""DDP's latest inputs held tensors, so the loader's batches need not be counted."""


def setting() -> str:
    return os.environ.get(PHASES_VARIABLE, "").strip().lower()


def install(*, with_ddp: bool = True) -> None:
    global installed
    if setting() in OFF_WORDS:
        return
    gc_clock.install()
    if with_ddp:
        wrap_ddp_start(_around_ddp_start)
    before_each_save(lambda: saves.append(time.monotonic()))
    _replacements.extend(
        replacements(
            first_batch=_around_first_batch,
            next_batch=_around_input,
            engine=_around_backward,
            wait=_around_wait,
            stream_wait=_around_stream_wait,
        )
    )
    installed = True


def put_in() -> None:
    """Put the wrappers in place, for a measured step or a pause. Other steps do not pay for them."""
    global _are_in
    _are_in = True
    for replacement in _replacements:
        replacement.put_in()


def take_out() -> None:
    global _are_in
    _are_in = False
    for replacement in _replacements:
        replacement.take_out()


@functools.cache
def _add_probes(**wraps: Callable[[Wrapped], Wrapped]) -> None:
    """Add, once, wrappers that only some jobs need."""
    _replacements.extend(replacements(**wraps))
    put_in()


def begin(sampled: Timeline) -> None:
    global timeline
    timeline = sampled
    if in_group:
        _add_probes(
            functional_wait=_around_functional_wait,
            send=_around_send,
            receive=_around_receive,
            routing=_around_routing,
        )
        if sampled.stream is not None:  # On the CPU such a call only queues, and the wait is seen anyway.
            _add_probes(collective=_around_collective)
    if not _are_in:
        put_in()


def end() -> None:
    global timeline
    ended, timeline = timeline, None
    if ended:
        take_out()


def abandon() -> None:
    """End the sampled step so that a wrapper which is still running touches CUDA no more."""
    if sampled := timeline:
        sampled.spoiled = True
    end()


def before_optimizer(optimizer: Any) -> None:
    if not model.parameters:
        model.note_optimizer(optimizer)
    if (sampled := timeline) and sampled.thread == get_ident():
        sampled.optimizers_open = 1
        sampled.enter(OPTIMIZER)


def after_optimizer() -> None:
    if (sampled := timeline) and sampled.thread == get_ident():
        sampled.optimizers_open = 0
        sampled.enter(OTHER)


def _in_measured_steps(original: Wrapped, timed: Wrapped) -> Wrapped:
    """A stand-in that on a measured step's thread calls `timed` with that step, unless Dynamo traces it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        global calls
        if _is_compiling():
            return original(*args, **kwargs)
        calls += 1
        try:
            if (sampled := timeline) is None or sampled.thread != get_ident():
                return original(*args, **kwargs)
            return timed(sampled, *args, **kwargs)
        except BaseException as error:
            failure.drop_our_frames(error)
            raise

    for each in (call, timed):
        torch_private.leave_frame_uncompiled(each.__code__)
    return functools.wraps(original)(call)


def _never_compiled(timed: Wrapped) -> Wrapped:
    @torch_private.hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return timed(*args, **kwargs)
        except BaseException as error:
            failure.drop_our_frames(error)
            raise

    return call


def _around_input(original: Wrapped) -> Wrapped:
    def next_batch(sampled: Timeline, iterator: object) -> Any:
        left = sampled.enter(INPUT)
        try:
            batch = original(iterator)
        finally:
            sampled.enter(left)
        if left != INPUT:  # One loader can draw on another.
            sampled.batches += 1
            if not _model_inputs_count:
                sampled.loaded += batches.elements_in(batch)
        return batch

    return _in_measured_steps(original, next_batch)


def _around_first_batch(original: Wrapped) -> Wrapped:
    """Time `iter(loader)`, which starts the workers."""

    def start_loading(sampled: Timeline, loader: object) -> Any:
        left = sampled.enter(INPUT)
        try:
            return original(loader)
        finally:
            sampled.enter(left)

    return _in_measured_steps(original, start_loading)


def _around_ddp_start(original: Wrapped) -> Wrapped:
    """Time the start of DDP's forward pass as a wait, since it broadcasts the model's buffers."""

    def start_forward(sampled: Timeline, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        global _model_inputs_count
        if not model.replicas:
            model.note_ddp(ddp)
        sampled.model_inputs += batches.elements_in((*args, *kwargs.values()) if kwargs else args)
        _model_inputs_count = sampled.model_inputs > 0
        sampled.enter(WAIT)
        try:
            return original(ddp, *args, **kwargs)
        finally:
            sampled.enter(FORWARD)

    return _in_measured_steps(original, start_forward)


def _around_backward(original: Wrapped) -> Wrapped:
    def run_backward(sampled: Timeline, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sampled.phase == BACKWARD:  # Reentrant checkpointing runs a backward pass inside another.
            return original(outputs, *args, **kwargs)
        if sampled.stream is not None and not sampled.follows_current_stream():
            sampled.spoiled = True
        if sampled.optimizers_open:
            sampled.note_closure()
        left = sampled.enter(BACKWARD)
        trains = bool(kwargs.get("accumulate_grad"))
        sampled.passes += trains
        hook = None
        # DDP and FSDP wait for their reductions in a final callback. Ours is queued before theirs.
        if trains and outputs and in_group:
            hook = before_final_callbacks(outputs[0], functools.partial(sampled.enter, WAIT))
        try:
            return original(outputs, *args, **kwargs)
        finally:
            sampled.enter(OPTIMIZER if sampled.optimizers_open else OTHER if trains else left)
            if hook:
                hook.pop(HOOK_KEY, None)

    return _in_measured_steps(original, run_backward)


def _around_wait(original: Wrapped, kind: Waits = Waits.PLAIN) -> Wrapped:
    @_never_compiled
    def wait(*args: Any, **kwargs: Any) -> Any:
        if (sampled := _may_wait()) is None:
            return original(*args, **kwargs)
        # On a side stream the wait overlaps with the step's work, and holds nothing up.
        if not sampled.follows_current_stream():
            sampled.waits.add(Waits.ON_SIDE_STREAM)
            return original(*args, **kwargs)
        sampled.waits.add(kind)
        return _as_waiting(sampled, original, *args, **kwargs)

    return wait


def _around_functional_wait(original: Wrapped) -> Wrapped:
    """Time the waits of DTensor's collectives, which tensor parallelism uses. Dynamo may trace these."""
    timed = _around_wait(original, Waits.FUNCTIONAL)

    def wait(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return original(*args, **kwargs)
        try:
            return timed(*args, **kwargs)
        except BaseException as error:
            failure.drop_our_frames(error)
            raise

    torch_private.leave_frame_uncompiled(wait.__code__)
    return functools.wraps(original)(wait)


def _around_collective(original: Wrapped) -> Wrapped:
    """Time a collective that is not asynchronous. From torch 2.7 it runs on the current stream, unawaited."""
    timed = _around_wait(original)

    @_never_compiled
    def collective(*args: Any, **kwargs: Any) -> Any:
        is_async = getattr(kwargs.get("opts", args[-1]), "asyncOp", True)
        return (original if is_async else timed)(*args, **kwargs)

    return collective


def _around_routing(original: Wrapped) -> Wrapped:
    """Count what an all-to-all with given splits brings as work, since that is how tokens reach experts."""
    timed = _around_collective(original)

    @_never_compiled
    def all_to_all(*args: Any, **kwargs: Any) -> Any:
        if (sampled := timeline) and len(args) > 3 and type(args[3]) in (list, tuple) and args[3]:
            sampled.routed += batches.elements_in(args[1])
        return timed(*args, **kwargs)

    return all_to_all


def _around_send(original: Wrapped) -> Wrapped:
    @_never_compiled
    def send(*args: Any, **kwargs: Any) -> Any:
        if sampled := timeline:
            sampled.has_exchanged = True
            _note_exchange(args)
        return original(*args, **kwargs)

    return send


def _around_receive(original: Wrapped) -> Wrapped:
    @_never_compiled
    def receive(*args: Any, **kwargs: Any) -> Any:
        if (sampled := timeline) and not sampled.has_exchanged and len(args) > 2:
            sampled.has_exchanged, sampled.upstream = True, global_rank(args[0], args[2])
        if sampled:
            sampled.receives_after_backward = sampled.passes > 0
            _note_exchange(args)
        return original(*args, **kwargs)

    return receive


def _note_exchange(arguments: tuple[Any, ...]) -> None:
    exchanges_in.update(filter(None, map(group_name, arguments[:1])))


def _around_stream_wait(original: Wrapped) -> Wrapped:
    """Time FSDP2's waits.

    FSDP2 communicates on streams of its own, and has the training stream wait for their events.
    """

    @torch_private.hidden_from_dynamo
    def wait_event(stream: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            (sampled := _may_wait()) is None
            or stream != sampled.stream
            or "fsdp" not in sys._getframe(1).f_globals.get("__name__", "")
        ):
            return original(stream, *args, **kwargs)
        sampled.waits.add(Waits.SHARDED)
        return _as_waiting(sampled, original, stream, *args, **kwargs)

    return wait_event


def _may_wait() -> Timeline | None:
    """The sampled step, if this thread works for it. A GPU's backward pass runs on a thread of autograd's."""
    if (sampled := timeline) is None or sampled.phase == WAIT:
        return None
    is_ours = sampled.thread == get_ident() or (
        sampled.phase == BACKWARD and torch_private.in_backward_pass()
    )
    return sampled if is_ours else None


def _as_waiting(sampled: Timeline, wait: Wrapped, /, *args: Any, **kwargs: Any) -> Any:
    left = sampled.enter(WAIT)
    try:
        return wait(*args, **kwargs)
    finally:
        sampled.enter(left)
