"""A toy job that also calls the synthetic NCCL. In step k it all-reduces k elements, inside `reduce k`."""

import ctypes
import os

import toy
from torch.profiler import record_function

import gpuprof_agent

caller = ctypes.CDLL(os.environ["CALLER_LIBRARY"])
caller.caller_run.restype = ctypes.c_char_p


def nccl(command):
    assert b"error" not in caller.caller_run(command.encode())


class Communicating(toy.Toy):
    def work(self):
        super().work()
        with record_function(f"reduce {self.steps}"):
            nccl(f"op count={self.steps} steps=6 ns=300000 live=1")
        nccl("op function=Send count=5 fused=3 steps=1 ns=50000 live=1")


if name := os.environ.get("NAME_FROM_CODE"):
    gpuprof_agent.start(job=name)
nccl(f"load release={os.environ.get('RELEASE', '2.32')}")
nccl(f"init size=2 rank={toy.rank()}")
toy.train(Communicating())
