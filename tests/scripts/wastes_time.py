"""A job of one process that loses most of its time. Usage: recompiles | logs | collects | makes_garbage"""

import gc
import sys
import time

import torch
import toy

job = toy.Toy()


def write_logs():
    time.sleep(0.25)


def recompiles():
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    scale = torch.compile(lambda rows: rows * 2, backend="aot_eager", dynamic=False)
    toy.train(job, lambda _: scale(torch.ones(job.steps + 1)) is None)


def logs():
    toy.train(job, lambda _: write_logs())


def tidy_up():
    gc.collect()


def collects():
    _heap = [[] for _ in range(10**6)]
    toy.train(job, lambda _: tidy_up())


def makes_garbage():
    """The collector runs unasked, and never gets past its youngest objects."""
    gc.set_threshold(10**6, 10**9)
    toy.train(job, lambda _: not [[] for _ in range(10**6 + 10**4)])


globals()[sys.argv[1]]()
