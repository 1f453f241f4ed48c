"""torch's private API for steps and profiling, with a probe wherever releases from 2.4 on differ."""

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple, TypeVar, cast

import torch

from gpuprof_agent import failure

Function = TypeVar("Function", bound=Callable[..., Any])

_torch: Any = torch
_autograd: Any = torch.autograd
_profiler: Any = torch.autograd.profiler

_MOST_GROUPS = 32

FAST_RANGE: Any = _torch._C._profiler._RecordFunctionFast
torch_function_mode_is_on: Callable[[], bool] = _torch._C._is_torch_function_mode_enabled


def hidden_from_dynamo(function: Function) -> Function:
    """Keep torch.compile from tracing the function or anything that it calls."""
    if not _skip_frames(function.__code__, recursive=True):
        # Costs 1.5 µs a call, and imports Dynamo only when first called.
        return cast("Function", _torch._disable_dynamo(function))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def leave_frame_uncompiled(code: CodeType, *, with_callees: bool = False) -> None:
    """Keep torch.compile from compiling the code by itself. It is still traced as part of a caller."""
    if not _skip_frames(code, recursive=with_callees):
        _torch._C._dynamo.eval_frame.skip_code(code)


def _skip_frames(code: CodeType, *, recursive: bool) -> bool:
    frames = _torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return False
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
    frames.set_code_exec_strategy(code, strategy)
    return True


def optimizer_hook_caller() -> CodeType:
    """The code of the wrapper that torch puts around every optimizer's `step`."""
    return cast("CodeType", _torch.optim.Optimizer.profile_hook_step(lambda: None).__code__)


def after_process_group_init(callback: Callable[[], object]) -> None:
    """Call back after `init_process_group`, under whatever name the script imported it."""
    c10d = getattr(torch.distributed, "distributed_c10d", None)
    if c10d is None or not hasattr(c10d, "_update_default_pg"):
        return
    original = c10d._update_default_pg

    @functools.wraps(original)
    def update_default_group(group: object) -> None:
        original(group)
        if group is not None:
            callback()

    c10d._update_default_pg = update_default_group


def before_rendezvous(callback: Callable[[], object]) -> None:
    c10d = getattr(torch.distributed, "distributed_c10d", None)
    if c10d is None or not hasattr(c10d, "rendezvous"):
        return
    original = c10d.rendezvous

    @functools.wraps(original)
    def rendezvous(*args: object, **kwargs: object) -> object:
        callback()
        return original(*args, **kwargs)

    c10d.rendezvous = rendezvous


def process_group_names() -> list[str]:
    world = getattr(getattr(torch.distributed, "distributed_c10d", None), "_world", None)
    return list(map(str, list(getattr(world, "pg_names", {}).values())))


def collective_counts(names: list[str] | None) -> dict[str, int]:
    """How many collectives these process groups have queued, or else the job's first groups."""
    groups, counts = _torch.distributed.distributed_c10d._world.pg_names, {}
    for group, name in list(groups.items())[:_MOST_GROUPS]:
        if (names is None and group.size() > 1) or name in (names or ()):
            try:
                counts[name] = group._get_sequence_number_for_group()
            except (RuntimeError, AttributeError) as error:  # Some backends do not count.
                if failure.raised_by_signal_handler(error):
                    raise
    return counts


def global_rank(group: object, group_rank: int) -> int | None:
    """A member's rank in the job. None stands for the default group."""
    if group is None:
        return group_rank
    members = _torch.distributed.distributed_c10d._world.pg_group_ranks.get(group, {})
    return next((rank for rank, local in list(members.items()) if local == group_rank), None)


def awaited_loader_worker(iterator: Any) -> int | None:
    """The pid of the worker that owes a DataLoader's iterator its next batch."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        return int(iterator._workers[iterator._task_info[iterator._rcvd_idx][0]].pid)
    return None


def process_group_details() -> dict[str, Any]:
    """The optional parts of a trace's `distributedInfo`."""
    c10d = _torch.distributed.distributed_c10d
    if not hasattr(c10d, "_get_all_pg_configs"):
        return {}
    return {"pg_count": c10d.get_pg_count(), "pg_config": c10d._get_all_pg_configs()}


def gloo_is_idle() -> bool:
    """Whether gloo's threads have retired every queued collective. True where torch cannot tell."""
    groups = _gloo_flight_record(entries=False).get("pg_status", {}).values()
    return all(group["last_completed_collective"] == group["last_enqueued_collective"] for group in groups)


def unfinished_gloo_operations() -> list[int]:
    """When this thread queued each gloo operation that has not ended.

    In nanoseconds since the epoch. It takes tens of milliseconds.
    """
    return [
        entry["time_created_ns"]
        for entry in _gloo_flight_record(entries=True).get("entries", [])
        if not entry["retired"] and entry.get("thread_id") in (None, str(threading.get_ident()))
    ]


def _gloo_flight_record(*, entries: bool) -> dict[str, Any]:
    dump = getattr(getattr(_torch._C, "_distributed_c10d", None), "_dump_fr_trace", None)
    return dict(pickle.loads(dump(entries, False, False))) if dump else {}


def flight_records(*, entries: bool, with_nccl: bool = True) -> dict[str, dict[str, Any]]:
    """The flight recorder's dump for each backend, without stack traces, whose first dump takes seconds."""
    if not process_group_names():
        return {}
    records = {"gloo": _gloo_flight_record(entries=entries)}
    return records | {"nccl": nccl_flight_record(entries=entries)} if with_nccl else records


def nccl_flight_record(*, entries: bool) -> dict[str, Any]:
    if dump := getattr(_torch._C._distributed_c10d, "_dump_nccl_trace", None):
        with contextlib.suppress(TypeError):  # Older releases take no arguments, and always dump all.
            return dict(pickle.loads(dump(entries, False, False)))
    return {}


def tensors_are_fake() -> bool:
    return _torch._C._get_dispatch_mode(_torch._C._TorchDispatchModeKey.FAKE) is not None


def without_torch_function() -> contextlib.AbstractContextManager[None]:
    """Keep the job's torch function modes from seeing what is called inside."""
    return cast("contextlib.AbstractContextManager[None]", _torch._C.DisableTorchFunction())


class Compilation(NamedTuple):
    began_at: float
    seconds: float
    is_repeat: bool
    location: str
    guard: str


def compilations_since(newest: object) -> tuple[object, list[Compilation]]:
    """Dynamo's newest record of a compilation, and those that it has made since the one given."""
    utils = sys.modules.get("torch._dynamo.utils")
    records = list(getattr(utils, "_compilation_metrics", ()))
    fresh = [vars(each) for each in itertools.takewhile(lambda each: each is not newest, reversed(records))]
    return records[-1] if records else None, [
        Compilation(
            each.get("start_time") or (each.get("start_time_us") or 0) / 1e6,
            (each.get("duration_us") or 0) / 1e6 or each.get("entire_frame_compile_time_s") or 0.0,
            bool(each.get("cache_size")),
            f"{each.get('co_name')} ({each.get('co_filename')}:{each.get('co_firstlineno')})",
            str(each.get("recompile_reason") or ""),  # torch 2.6 and older do not keep it.
        )
        for each in reversed(fresh)
    ]


def in_backward_pass() -> bool:
    return bool(_torch._C._current_graph_task_id() != -1)


@functools.cache
def linked_function(name: str) -> Callable[..., int] | None:
    """The copy of a CUDA or CUPTI function that torch's own calls reach. There is none on AMD's GPUs."""
    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(torch._C.__file__), name, None)


def has_cuda_context(device: int) -> bool:
    return bool(_torch._C._cuda_hasPrimaryContext(device))


def any_profiler_is_recording() -> bool:
    return bool(_profiler._is_profiler_enabled)


def set_profiler_is_recording(recording: bool) -> None:
    """Set the process-wide flag that torch's Python code reads before it opens optional ranges."""
    _profiler._set_is_profiler_enabled(recording)


def thread_is_being_profiled() -> bool:
    return bool(_autograd._profiler_enabled())


def record_ranges_on_this_thread(enabled: bool) -> None:
    """Switch the recording of new ranges on or off.

    Ranges that are open still end. torch's own switch for this logs a warning, and 2.4 lacks it.
    """
    _autograd._enable_record_function(enabled)


def replace_fast_range_method(name: str, method: object) -> None:
    """Replace a method of `_RecordFunctionFast` in place.

    The class is immutable, and a stand-in would miss the modules that have imported it already.
    """
    (namespace,) = gc.get_referents(vars(FAST_RANGE))
    namespace[name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(FAST_RANGE))


def cpp_range_test() -> Callable[[CodeType], bool]:
    """A test of whether torch's C++ holds a range open for as long as some code calls other Python code."""
    # `Function.apply` has no frame from torch 2.14, so the functions' own `forward` stands for it.
    kinds, forwards = [_autograd.Function], set()
    while kinds:
        kinds += type.__subclasses__(kind := kinds.pop())
        forwards.add(getattr(inspect.unwrap(kind.forward), "__code__", None))
    compiled = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
    return lambda code: code in forwards or code.co_filename == _torch._ops.__file__ or code in compiled


def hold_profiler_memory() -> object:
    """An object that keeps this thread's events in memory, unless their profiler is stopped.

    It is a future that never completes, whose callback carries a copy of the thread's state.
    """
    future: Any = torch.futures.Future()
    with _profiler.record_function("gpuprof::hold") as holder:
        holder._call_end_callbacks_on_future(future)
    return future


def device_tracing_stopped_early() -> bool:
    return bool(getattr(_autograd, "_is_kineto_stopped", bool)())


def wrap_profiler_calls(**wrappers: Callable[[Any], Any]) -> None:
    """Wrap `prepare`, `enable` and `disable` as every profiler class of torch calls them.

    `Kineto` below reaches the same functions through another module, so it bypasses the wrappers.
    """
    from torch.autograd import profiler_legacy

    for verb, wrap in wrappers.items():
        for module, name in ((_profiler, f"_{verb}_profiler"), (profiler_legacy, f"_{verb}_profiler_legacy")):
            if hasattr(module, name):
                setattr(module, name, wrap(getattr(module, name)))


def prepare_kineto(config: object, activities: object) -> None:
    taking_over(lambda: _autograd._prepare_profiler(config, activities))


def taking_over(prepare: Callable[[], Any]) -> Any:
    """Prepare a profiler while another session may exist.

    Preparing cancels any other session. torch 2.4 raises instead, unless it is on this thread.
    """
    try:
        return prepare()
    except RuntimeError as error:
        if "when it's not running" not in str(error):
            raise
    heir = Kineto()
    heir.start()
    heir.stop()
    return prepare()


class Kineto:
    """One session of the profiler underneath torch.profiler.

    torch.profiler.profile itself would import Inductor (seconds, in a process with no optimizer),
    synchronise a device that the job may not use, and keep its results alive in a reference cycle.
    """

    def __init__(
        self, *, cuda: bool = False, shapes: bool = False, stacks: bool = False, memory: bool = False
    ) -> None:
        experimental = _torch._C._profiler._ExperimentalConfig
        # Skips building Python events, which takes a third of the stall. Stacks need them.
        fast = {"trace_only": True} if hasattr(experimental, "trace_only") and not stacks else {}
        self._profile = _profiler.profile(
            use_kineto=True,
            use_device="cuda" if cuda else None,
            record_shapes=shapes,
            with_stack=stacks,
            profile_memory=memory,
            experimental_config=experimental(**fast),
        )
        if hasattr(self._profile, "create_trace_id"):
            self._profile.trace_id = self._profile.create_trace_id()
        self._results: list[Any] = []

    def prepare(self) -> None:
        prepare_kineto(self._profile.config(), self._profile.kineto_activities)

    def start(self, *, user_ranges_only: bool = False) -> None:
        scopes = [{_torch._C._profiler.RecordScope.USER_SCOPE}] if user_ranges_only else []
        _autograd._enable_profiler(self._profile.config(), self._profile.kineto_activities, *scopes)

    def add_metadata(self, key: str, json_value: str) -> None:
        _autograd._add_metadata_json(key, json_value)

    def stop(self, then: Iterable[object] = ()) -> None:
        """Stop recording. `then` is iterated before any Python code runs."""
        # A signal that arrives during this long call is handled as it returns, and a handler that raises
        # would drop the result. Inside list.extend no handler runs until the result is stored.
        self._results.extend(itertools.chain(itertools.starmap(_autograd._disable_profiler, [()]), then))

    def save(self, path: str) -> None:
        """Export the trace. It fails silently, so look for the file."""
        if self._results:
            self._results[0].save(path)

    def release(self) -> None:
        self._results.clear()

    def detach(self, then: Iterable[object] = ()) -> None:
        """Take the profiler off this thread without touching Kineto, CUPTI or the events' memory."""
        options = _torch._C._autograd._ProfilerDisableOptions(True, False)
        list(itertools.chain(map(_autograd._disable_profiler_legacy, [options]), then))
