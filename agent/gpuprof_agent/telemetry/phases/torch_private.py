"""torch's private API for phases. A release that lacks a part of it loses only that phase."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import torch

from gpuprof_agent.runtime.torch_private import hidden_from_dynamo

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

HOOK_KEY = -1

_COLLECTIVES = [
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("allgather", "_allgather_base", "all_gather_single", "alltoall"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
]

_torch: Any = torch
_queue_callback = _torch.autograd.Variable._execution_engine.queue_callback


class Replacement:
    """A function's stand-in, which leaves alone whatever another tool has put there since."""

    def __init__(self, owner: object, name: str, wrap: Wrap) -> None:
        self._owner, self._name = owner, name
        self._names = vars(owner)
        self._original = self._names[name]
        self._wrapper = wrap(getattr(owner, name))

    def put_in(self) -> None:
        if self._names[self._name] is self._original:
            setattr(self._owner, self._name, self._wrapper)

    def take_out(self) -> None:
        if self._names[self._name] is self._wrapper:
            setattr(self._owner, self._name, self._original)


def replacements(**wraps: Wrap) -> list[Replacement]:
    """The stand-ins for the places that `wraps` names."""
    c10d = getattr(_torch._C, "_distributed_c10d", None)
    group, loading = getattr(c10d, "ProcessGroup", object), _torch.utils.data.dataloader
    # Only a job that has imported it can use it.
    functional = sys.modules.get("torch.distributed._functional_collectives")
    places = {
        "first_batch": (loading.DataLoader, ["__iter__"]),
        "next_batch": (loading._BaseDataLoaderIter, ["__next__"]),
        "engine": (_torch.autograd, ["_engine_run_backward"]),
        "wait": (getattr(c10d, "Work", object), ["wait"]),
        "stream_wait": (_torch.cuda.Stream, ["wait_event"]),
        "functional_wait": (getattr(functional, "AsyncCollectiveTensor", object), ["wait", "trigger_wait"]),
        "send": (group, ["send"]),
        "receive": (group, ["recv"]),
        "routing": (group, ["alltoall_base", "all_to_all_single"]),
        "collective": (group, _COLLECTIVES),
    }
    return [
        Replacement(owner, name, wraps[place])
        for place, (owner, names) in places.items()
        for name in names
        if place in wraps and name in vars(owner)
    ]


def before_each_save(callback: Callable[[], object]) -> None:
    """Have `torch.save` call back as it begins, through a check that is over before anything is pickled."""
    if check := getattr(_torch.serialization, "_check_save_filelike", None):

        @functools.wraps(check)
        def check_and_call_back(file: object) -> None:
            callback()
            check(file)

        _torch.serialization._check_save_filelike = check_and_call_back


def group_name(group: object) -> str | None:
    return cast("str | None", _torch.distributed.distributed_c10d._world.pg_names.get(group))


def global_rank(group: object, rank: object) -> int | None:
    members = _torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, {})
    return next((overall for overall, inside in members.items() if inside == rank), None)


def wrap_ddp_start(wrap: Wrap) -> None:
    """Wrap it for good, because torch.compile guards on it and would compile again after each change."""
    ddp = _torch.nn.parallel.DistributedDataParallel
    if hasattr(ddp, "_pre_forward"):
        ddp._pre_forward = wrap(ddp._pre_forward)


@hidden_from_dynamo
def before_final_callbacks(output: Any, callback: Callable[[], object]) -> dict[int, object] | None:
    """Have the next backward pass from `output` call it. Removing HOOK_KEY from the result undoes that.

    `register_hook` does the same at several times the cost.
    """
    compiled = sys.modules.get("torch._dynamo.compiled_autograd")
    if (
        type(output) is not torch.Tensor
        or (node := output.grad_fn) is None
        or output._backward_hooks is not None
        or getattr(compiled, "compiled_autograd_enabled", False)  # It would take the hook into its graph.
    ):
        return None
    # Called with the gradient, which becomes the default of `next`. So it gives None, and runs no Python.
    hooks: Any = OrderedDict({HOOK_KEY: functools.partial(next, map(_queue_callback, (callback,)))})
    output._backward_hooks = hooks
    node._register_hook_dict(output)
    return cast("dict[int, object]", hooks)
