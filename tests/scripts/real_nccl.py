"""Drive the profiler code inside the real libnccl with no GPU, on hand-made records.

NCCL loads the plugin, picks its version, fills the descriptors and runs its profiler thread.
This script decides the order of the calls, and plays the GPU. Usage: real_nccl.py LIBRARY LAYOUT_AS_JSON
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

LAYOUT = json.loads(sys.argv[2])
ALL_REDUCE, SEND, FLOAT32, RING, SIMPLE = 4, 6, 7, 1, 2
COUNT, CHANNELS, DURATION_NS = 1_048_576, 4, 100_000

library = ctypes.CDLL(sys.argv[1])
base = ctypes.cast(library.ncclGetVersion, ctypes.c_void_p).value - LAYOUT["symbols"]["ncclGetVersion"]
mask = ctypes.c_int.from_address(base + LAYOUT["symbols"]["ncclProfilerEventMask"])


class Record:
    def __init__(self, kind, fields):
        self._layout = LAYOUT[kind]
        self._memory = ctypes.create_string_buffer(self._layout["size"] + 64)
        self.address = ctypes.addressof(self._memory) + 63 & ~63
        self.set(fields)

    def set(self, fields):
        for name, value in fields.items():
            offset, size = self._layout[name]
            ctypes.memmove(self.address + offset, value.to_bytes(size, "little"), size)

    def get(self, name):
        offset, size = self._layout[name]
        return int.from_bytes(ctypes.string_at(self.address + offset, size), "little")


def call(name, *arguments):
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))
    values = (getattr(argument, "address", argument) for argument in arguments)
    assert function(base + LAYOUT["symbols"][f"ncclProfiler{name}"])(*values) == 0, name


class Communicator:
    def __init__(self):
        self._started, self._completed = ((ctypes.c_uint64 * 8192)() for _ in range(2))
        self._abort_flag = ctypes.c_uint32()
        self._items = 0
        self._kept = []
        fields = {"commHash": 0xFEED, "rank": 3, "nRanks": 8, "nNodes": 2}
        fields["abortFlag"] = ctypes.addressof(self._abort_flag)
        fields["profiler.workStarted"] = ctypes.addressof(self._started)
        fields["profiler.workCompleted"] = ctypes.addressof(self._completed)
        self.record = Record("ncclComm", fields)
        call("PluginInit", self.record)
        call("ThreadCreate", self.record, None)

    def all_reduce(self):
        shape = {"count": COUNT, "datatype": FLOAT32}
        call_record = Record("ncclInfo", {"comm": self.record.address, "coll": ALL_REDUCE, **shape})
        call("StartGroupApiEvent", call_record, 0)
        call("StartCollApiEvent", call_record, 0)
        call("StopCollApiEvent")
        fields = {"func": ALL_REDUCE, "algorithm": RING, "protocol": SIMPLE, "channelHi": CHANNELS - 1}
        task = self._task("ncclTaskColl", fields | shape | {"collApiEventHandle": _call_handle()})
        self._launch({"collTaskQueue.head": task.address})
        return task

    def send(self):
        fields = {"func": SEND, "count": 1000, "datatype": FLOAT32, "root": 5, "channelMask": 2**CHANNELS - 1}
        self._launch({"p2pTaskQueue.head": self._task("ncclTaskP2p", fields).address})

    def transfer(self, task, size):
        """One step of a network send. NCCL calls an operation a send by its transport, which this lacks."""
        fields = {"subs[0].eActivationMask": mask.value, "subs[0].pid": os.getpid(), "subs[0].nsteps": 1}
        fields["subs[0].profilerContext"] = self.record.get("profilerContext")
        fields["subs[0].taskEventHandle"] = task.get("eventHandle")
        work = Record("ncclProxyArgs", fields | {"sliceSteps": 1, "subs[0].transSize": size})
        call("StartProxyOpEvent", 0, work)
        call("StartSendProxyStepEvent", 0, work, 0)
        for state in (8, 20, 9):
            call("RecordProxyStepEventState", 0, work, 0, state)
        call("StopProxyStepEvent", 0, work, 0)
        call("StopProxyOpEvent", 0, work)

    def destroy(self):
        call("ThreadDestroy", self.record)
        call("PluginFinalize", self.record)

    def _task(self, kind, fields):
        self._kept.append(Record(kind, fields | {"nChannels": CHANNELS, "eActivationMask": mask.value}))
        return self._kept[-1]

    def _launch(self, queue):
        fields = {"comm": self.record.address, "channelMask": 2**CHANNELS - 1, "hasProfilerOps": 1}
        plan = Record("ncclKernelPlan", fields | queue)
        call("StartGroupEvent", plan)
        call("StartTaskEvents", plan)
        call("PostPlanWork", self.record, plan)
        call("StopTaskEvents", plan)
        call("StopGroupEvent", plan)
        call("StopGroupApiEvent")
        self._items += 1
        began = 10**15 + self._items * 10**6
        for times, moment in ((self._started, began), (self._completed, began + DURATION_NS)):
            for channel in range(CHANNELS):
                word = channel * 128 + self._items % 64 * 2
                times[word + 1] = moment
                times[word] = self._items


def _call_handle():
    """NCCL keeps it in a thread-local variable."""
    storage = ctypes.c_void_p()
    thread_data = 10  # RTLD_DI_TLS_DATA
    assert ctypes.CDLL(None).dlinfo(ctypes.c_void_p(library._handle), thread_data, ctypes.byref(storage)) == 0
    offset, _ = LAYOUT["ncclProfilerApiState_t"]["collApiEventHandle"]
    return ctypes.c_uint64.from_address(
        storage.value + LAYOUT["symbols"]["ncclProfilerApiState"] + offset
    ).value


def pause(word):
    print(word, flush=True)
    while not Path(word).exists():
        time.sleep(0.01)


for stage in ("first", "second"):
    communicator = Communicator()
    for _ in range(20):
        communicator.transfer(communicator.all_reduce(), 4096)
    communicator.send()
    pause(stage)
    communicator.destroy()  # NCCL closes the plugin here, and opens it again for the next.
