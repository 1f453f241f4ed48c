"""The end of one optimizer's step as the boundary, however many optimizers there are."""

import inspect
import sys
import weakref
from collections.abc import Callable

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gpuprof_agent import failure
from gpuprof_agent.runtime import optimizer_hooks, running_job, torch_private
from gpuprof_agent.startup import lifecycle
from gpuprof_agent.steps.sources import compiled, function, selection
from gpuprof_agent.steps.steps import Steps
from gpuprof_agent.telemetry.phases import model, probes
from gpuprof_protos.formats.manifest import MAX_STEP_NUMBER
from gpuprof_protos.formats.numbering import BY_JOB, BY_OPTIMIZER

# Another optimizer takes over after this many of its steps without one of the followed optimizer.
_STEPS_TO_TAKE_OVER = 8


def _nothing() -> None:
    return None


_followed: Callable[[], object] = _nothing
_boundary: Callable[[], object] = _nothing
_may_nest = False
_rival_steps: dict[int, int] = {}
_rivals_counted_at = 0


def install() -> None:
    _leave_hooks_uncompiled()
    # Never removed: changing the hooks while they run raises in the job.
    register_optimizer_step_pre_hook(_pre_hook)
    register_optimizer_step_post_hook(_post_hook)


def install_late(kinds: list[str]) -> None:
    """Add these of the two hooks to a job that is running. Steps need only the one after."""
    _leave_hooks_uncompiled()
    for kind in kinds:
        optimizer_hooks.add(kind, _pre_hook if kind == optimizer_hooks.BEFORE else _post_hook)


def _leave_hooks_uncompiled() -> None:
    """Dynamo may trace them as part of the job's code, but must not compile them by themselves."""
    for hook in (_pre_hook, _post_hook):
        torch_private.leave_frame_uncompiled(hook.__code__, with_callees=True)


def unfollow() -> None:
    global _followed
    _followed = _nothing


def _pre_hook(optimizer: object, args: object, kwargs: object) -> None:
    if is_dynamo_compiling():
        compiled.call_after_graph(_before_step, optimizer, selection.OPTIMIZER)
    elif probes.timeline or not model.parameters:
        _before_step(optimizer, 0)


def _post_hook(optimizer: object, args: object, kwargs: object) -> None:
    if is_dynamo_compiling():
        compiled.call_after_graph(_after_step, optimizer, selection.OPTIMIZER)
    else:
        _after_step(optimizer, 0)


@torch_private.hidden_from_dynamo
def _before_step(optimizer: object, inlined_steps: int) -> None:
    probes.before_optimizer(optimizer)


@torch_private.hidden_from_dynamo
def _after_step(optimizer: object, inlined_steps: int) -> None:
    if not selection.current and _followed() is optimizer:
        if not (_may_nest and _is_nested_step(inlined_steps)):
            _boundary()
        return
    if not model.parameters:  # The hook before the step has not run.
        model.note_optimizer(optimizer)
    if probes.timeline and not _is_nested_step(inlined_steps):
        probes.after_optimizer()
    if not selection.current:
        _consider(optimizer, inlined_steps)


@failure.guarded
def _consider(optimizer: object, inlined_steps: int) -> None:
    global _followed, _boundary, _may_nest, _rivals_counted_at
    if torch_private.tensors_are_fake():  # The step is being traced, not taken.
        return
    agent = lifecycle.activate(deliberately=False)
    if agent is None:
        return
    if _followed() is not None:
        if _rivals_counted_at != agent.steps.count or len(_rival_steps) > 10_000:
            _rivals_counted_at = agent.steps.count
            _rival_steps.clear()
        seen = _rival_steps[id(optimizer)] = _rival_steps.get(id(optimizer), 0) + 1
        if seen < _STEPS_TO_TAKE_OVER and not _is_preferred_after_attach(optimizer, agent.steps):
            return
    # A wrapper such as ZeRO still has work to do when the optimizer inside it is done.
    if _is_nested_step(inlined_steps):
        return
    function.warn_if_not_found()
    _followed, _boundary = weakref.ref(optimizer), agent.steps.boundary
    _may_nest = _may_call_inherited_step(optimizer)
    if lifecycle.attached and agent.steps.numbering != BY_JOB:
        _number_after_attach(optimizer, agent.steps)
    _boundary()


def _is_preferred_after_attach(optimizer: object, steps: Steps) -> bool:
    """Which optimizer steps first after an attach is chance, so all ranks move on to the largest."""
    if not lifecycle.attached or steps.count > _STEPS_TO_TAKE_OVER:
        return False
    return running_job.size_of(optimizer) > running_job.size_of(_followed())


def _number_after_attach(optimizer: object, steps: Steps) -> None:
    steps.start_afresh()
    if 0 < (taken := running_job.steps_taken_by(optimizer) or 0) < MAX_STEP_NUMBER // 2:
        steps.number, steps.numbering = taken - 1, BY_OPTIMIZER


def _may_call_inherited_step(optimizer: object) -> bool:
    """Whether it may call `super().step()`, which runs the hook a second time for one step."""
    steps = {inspect.unwrap(vars(kind)["step"]) for kind in type(optimizer).__mro__ if "step" in vars(kind)}
    return len(steps) > 2  # Its own, and the abstract one of Optimizer.


def _is_nested_step(inlined_steps: int) -> bool:
    return inlined_steps + compiled.open_steps(sys._getframe()) > 1
