"""What a blocked thread waits for, read from its frames, which are given innermost first.

Only the locals of torch's own frames are read. Before Python 3.13 that leaves a copy of them in the frame,
which would keep a long-lived frame's tensors alive.
"""

import dis
import functools
import itertools
from types import CodeType

from gpuprof_agent.runtime import torch_private
from gpuprof_agent.runtime.foreign_frames import Frame, local_of

_C10D, _LOADER = "torch/distributed/distributed_c10d.py", "torch/utils/data/dataloader.py"
_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}
# Tensor's methods that need a result on the host, and what `torch.cuda.synchronize` and a stream's call.
_SYNCING = {"item", "tolist", "cpu", "numpy", "nonzero", "synchronize", "_cuda_synchronize"}
_CALLS = {"CALL", "PRECALL", "CALL_METHOD", "CALL_FUNCTION"}
# These take the keywords' names from the stack too.
_KEYWORD_CALLS = {"CALL_KW", "CALL_FUNCTION_KW"}
_FILLERS = {"PUSH_NULL", "KW_NAMES", "EXTENDED_ARG", "NOP"}


def is_in_native_wait(frames: list[Frame]) -> bool:
    """Whether the thread is inside a native method named `wait`.

    That is how `Work.wait` looks, which has no frame. The standard library's are Python, but for `os.wait`.
    """
    if not frames or "wait" not in frames[0].code.co_names:
        return False
    if frames[0].code.co_filename.endswith("torch/futures/__init__.py"):
        return False
    receiver, method = _method_called_at(frames[0].code, frames[0].offset)
    return method == "wait" and receiver != "os"


def is_in_device_sync(frames: list[Frame]) -> bool:
    """Whether the thread is inside a call that waits for the GPU, as far as the call's name tells."""
    if not frames or _SYNCING.isdisjoint(frames[0].code.co_names):
        return False
    return _method_called_at(frames[0].code, frames[0].offset)[1] in _SYNCING


def is_in_gc_collect(frames: list[Frame]) -> bool:
    """Whether the thread has called `gc.collect`. That holds the GIL, so it is seen as it returns."""
    if not frames or "collect" not in frames[0].code.co_names:
        return False
    return _method_called_at(frames[0].code, frames[0].offset) == ("gc", "collect")


def peer(thread: int, frames: list[Frame]) -> int | None:
    """The rank at the other end of the `send` or `recv` that the thread is in."""
    for frame in frames:
        if (name := _PEER_ARGUMENTS.get(frame.code.co_name)) and frame.code.co_filename.endswith(_C10D):
            local = functools.partial(local_of, thread, frame.code)
            if type(rank := local(name)) is int:
                return rank
            if type(rank := local(f"group_{name}")) is int:
                return torch_private.global_rank(local("group"), rank)
    return None


def loader_worker(thread: int, frames: list[Frame]) -> int | None:
    """The pid of the DataLoader worker that the thread waits for."""
    for frame in frames:
        if frame.code.co_name == "_try_get_data" and frame.code.co_filename.endswith(_LOADER):
            return torch_private.awaited_loader_worker(local_of(thread, frame.code, "self"))
    return None


@functools.lru_cache(maxsize=64)
def _method_called_at(code: CodeType, offset: int) -> tuple[object, object]:
    """The names in the call `receiver.method(...)` that is under way, or two Nones."""
    before = list(itertools.takewhile(lambda each: each.offset <= offset, dis.get_instructions(code)))
    if not before or (call := before.pop()).opname not in _CALLS | _KEYWORD_CALLS:
        return None, None
    if before and before[-1].opname == "PRECALL":
        before.pop()
    arguments = (call.arg or 0) + (call.opname in _KEYWORD_CALLS)
    while before and (arguments > 0 or before[-1].opname in _FILLERS):
        skipped = before.pop()
        arguments -= dis.stack_effect(skipped.opcode, skipped.arg, jump=False)
    if len(before) < 2 or before[-1].opname not in ("LOAD_METHOD", "LOAD_ATTR"):
        return None, None
    return before[-2].argval, before[-1].argval
