"""What an event is, going by its category and its name."""

import enum
import re

from gpuprof_analysis.model.communication import Transport, transport_of
from gpuprof_analysis.model.kernel_classes import PRODUCTS, class_of_operator
from gpuprof_protos.formats import gc_notes


class Layer(enum.IntEnum):
    IGNORED = 0
    DEVICE = 1
    OPERATORS = 2
    """Operators and named ranges, which nest with each other."""
    CALLS = 3
    """Of the CUDA or HIP runtime and driver."""
    PYTHON = 4
    STEPS = 5
    UNREAD = 6
    """Of a kind that we do not know, which may well be work."""


class Role(enum.IntFlag):
    NONE = 0
    KERNEL = enum.auto()
    COPY = enum.auto()
    MEMSET = enum.auto()
    COLLECTIVE = enum.auto()
    CUSTOM_ALLREDUCE = enum.auto()
    EXPERT = enum.auto()
    SYMMETRIC_MEMORY = enum.auto()
    OPERATOR = enum.auto()
    COMPUTES = enum.auto()
    RANGE = enum.auto()
    SYNC = enum.auto()
    LAUNCH = enum.auto()
    GRAPH = enum.auto()
    INPUT = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    GC = enum.auto()
    ENQUEUES = enum.auto()
    NAMED_AS_A_STEP = enum.auto()
    COMPILE = enum.auto()
    PRODUCT = enum.auto()
    """A matrix product, a convolution or an attention."""
    CALLS_PEERS = enum.auto()
    OLD_LAYOUT = enum.auto()
    """An operator from a profiler that kept stacks and allocations in ways that are not read."""


STEP_NAME = re.compile(r"ProfilerStep#(\d+)")
TRANSPORT_ROLES = {
    Transport.NCCL: Role.COLLECTIVE,
    Transport.CUSTOM_ALLREDUCE: Role.CUSTOM_ALLREDUCE,
    Transport.EXPERT: Role.EXPERT,
    Transport.SYMMETRIC_MEMORY: Role.SYMMETRIC_MEMORY,
}
BYPASSES_NCCL = Role.CUSTOM_ALLREDUCE | Role.EXPERT | Role.SYMMETRIC_MEMORY

_DEVICE_ROLES = {
    "kernel": Role.KERNEL,
    "gpu_memcpy": Role.COPY,
    "memcpy": Role.COPY,
    "gpu_memset": Role.MEMSET,
    "memset": Role.MEMSET,
}
# Kineto has a runtime and a driver for each make: cuda, xpu, mtia, privateuse1 and so on.
_CALL_CATEGORY = re.compile(r"runtime|\w+_(?:runtime|driver)|hpu_op")
# These repeat other events, or describe the profiler itself.
_NOT_WORK = (
    *("trace", "overhead", "gpu_user_annotation", "cuda_sync", "cuda_event", "external_correlation"),
    *("cuda_profiler_range", "xpu_scope_profiler", "mtia_counters", "cpu_instant_event"),
)
# torch.autograd.profiler without Kineto writes no categories, and this for a pid.
_LEGACY_PROCESS = "CPU functions"
# These neither launch nor wait, and can be most of a trace's calls.
_QUERY = re.compile(
    r"(?:cuda|cu|hip)(?:EventQuery|StreamIsCapturing|Occupancy|(?:Func|Device|Stream)?Get|PeekAtLastError)"
)
_SYNC_CALL = re.compile(
    r"\w*Synchronize|(?:cuda|cu|hip)Memcpy(?:WithStream|DtoH)?(?:_v\d+)?$|ur(?:QueueFinish|EventWait)$"
)
_GC = ("Python GC", "<built-in function collect>")
# Old traces file ranges under operators.
_RANGE_NAME = re.compile(r"enumerate\(|Optimizer\.|gloo:|nccl:|## |\w*DataParallel\.forward")
# These only wrap other operators, or wait for other ranks.
_NOT_COMPUTE = re.compile(r"autograd::engine::|_?c10d\w*::|record_param_comms")
# Dynamo marks its work with ranges in older releases of torch, and with operators in newer ones.
_COMPILING = " (dynamo_timed)"
_AUTOGRAD_NODE = re.compile(r"autograd::engine::|torch::autograd::|\w+Backward\d*$")
_PHASE_RANGES = (
    (Role.GC, re.compile(f"^{gc_notes.RANGE_NAME}$")),
    (
        Role.INPUT,
        re.compile(r"enumerate\(Data|data[ _]?load|load[ _]?(?:data|batch)|(?:get|next)_batch", re.I),
    ),
    (Role.OPTIMIZER, re.compile(r"^\W*optimizer(?:[._ ](?:step|zero_grad)|\W*$)", re.I)),
    (Role.BACKWARD, re.compile(r"(?:^\W*|\.)backward\W*$", re.I)),
    (Role.FORWARD, re.compile(r"(?:^\W*|\.)forward\W*$", re.I)),
)


def classify(category: str, name: str, process: object) -> tuple[Layer, Role]:
    category = category.lower()
    layout = Role.NONE if category == "cpu_op" else Role.OLD_LAYOUT
    if not category and process == _LEGACY_PROCESS:
        category = "user_annotation" if "::" not in name and _range_role(name) else "cpu_op"
    if role := _DEVICE_ROLES.get(category):
        if role is Role.KERNEL and (transport := transport_of(name)):
            role |= TRANSPORT_ROLES[transport]
        return Layer.DEVICE, role | Role.NAMED_AS_A_STEP if STEP_NAME.fullmatch(name) else role
    if category != "gpu_user_annotation" and STEP_NAME.fullmatch(name):
        return Layer.STEPS, Role.NONE
    if _CALL_CATEGORY.fullmatch(category):
        if _QUERY.match(name):
            return Layer.IGNORED, Role.NONE
        launches = Role.LAUNCH if "Launch" in name else Role.NONE
        launches |= Role.GRAPH if "GraphLaunch" in name else Role.NONE
        return Layer.CALLS, Role.SYNC if _SYNC_CALL.match(name) else launches
    if name in _GC or category == "python_function":
        return Layer.PYTHON, Role.GC if name in _GC else Role.NONE
    if category == "user_annotation" or (category in ("cpu_op", "operator") and _RANGE_NAME.match(name)):
        return Layer.OPERATORS, Role.RANGE | _range_role(name)
    if category in ("cpu_op", "operator"):
        return Layer.OPERATORS, Role.OPERATOR | _operator_role(name) | layout
    return Layer.IGNORED if category in _NOT_WORK else Layer.UNREAD, Role.NONE


def _range_role(name: str) -> Role:
    if name.startswith("gloo:"):
        return Role.COLLECTIVE
    if name.startswith("nccl:"):
        return Role.ENQUEUES
    if name.endswith(_COMPILING):
        return Role.COMPILE
    return next((role for role, pattern in _PHASE_RANGES if pattern.search(name)), Role.NONE)


def _operator_role(name: str) -> Role:
    role = Role.BACKWARD if _AUTOGRAD_NODE.match(name) else Role.NONE
    if name == "aten::copy_":
        return role | Role.COPY
    if name.startswith("c10d::"):
        return Role.CALLS_PEERS
    if name.endswith(_COMPILING):
        role |= Role.COMPILE
    elif class_of_operator(name) in PRODUCTS:
        role |= Role.PRODUCT
    return role if _NOT_COMPUTE.match(name) else role | Role.COMPUTES
