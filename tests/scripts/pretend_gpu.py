"""A stand-in for a GPU at torch's own boundary: two devices, of which the job uses the second."""

import gc
import os
import sys
import threading
import types
import warnings

import torch
import toy

from gpuprof_agent.phases import probes

stop = torch.autograd._disable_profiler


def note_stop():
    print(f"stop with TEARDOWN_CUPTI={os.environ.get('TEARDOWN_CUPTI')};")
    return stop()


def runtime_call(name):
    def call():
        print(f"{name};")
        return 35 if toy.told(f"{name} fails") else 0

    return call


class Event:
    """On a stream that runs a step behind its host, and takes a second for whatever it is given."""

    def __init__(self, enable_timing):
        self.recorded_at, self.pid = None, os.getpid()

    def __del__(self, getpid=os.getpid, abort=os.abort):
        if getpid() != self.pid:
            abort()

    def record(self):
        self.recorded_at = job.steps

    def query(self):
        assert threading.current_thread() is threading.main_thread()
        return job.steps > self.recorded_at

    def elapsed_time(self, end):
        assert end.query()
        return 1000.0


def use_gpu():
    calls = {name: runtime_call(name) for name in ("cudaProfilerStart", "cudaProfilerStop")}
    torch.cuda.cudart = lambda: types.SimpleNamespace(**calls, cudaGetErrorString=lambda code: "old driver")
    torch.cuda.nvtx.range_start = lambda name: print(f"begin {name};") or name
    torch.cuda.nvtx.range_end = lambda name: print(f"end {name};")
    warnings.filterwarnings("ignore", "CUDA is not available")
    bytes_held = {"allocated_bytes": {"all": {"current": 1000}}, "reserved_bytes": {"all": {"current": 4000}}}
    torch.cuda.current_device = lambda: 1
    torch.cuda.Event = Event
    torch.cuda.device_count = lambda: 2
    torch._C._cuda_hasPrimaryContext = lambda device: device == 1
    torch.cuda.memory_stats_as_nested_dict = lambda device: bytes_held
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=f"0000-{device}")
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.synchronize = lambda device: print(f"synchronize {device};")
    torch.cuda.memory_snapshot = lambda: [{"segment_pool_id": (0, int(toy.told("graphs")))}]
    torch.autograd._is_kineto_stopped = lambda: toy.told("overflow")
    torch.autograd._disable_profiler = note_stop
    torch.cuda.is_initialized = lambda: True


job = toy.Toy()
job.step()
use_gpu()


def fork_a_worker(_):
    if toy.told("fork") and probes.timeline:
        if (pid := os.fork()) == 0:
            gc.collect()
            os._exit(0)
        print(f"a worker forked in a sampled step ended with {os.waitpid(pid, 0)[1]};")


toy.train(job, fork_a_worker)
sys.stdout.write(f"at the end TEARDOWN_CUPTI={os.environ.get('TEARDOWN_CUPTI')};")
