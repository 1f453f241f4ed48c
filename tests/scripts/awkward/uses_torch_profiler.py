"""Runs torch's profiler afterwards, with the Python tracer, which hooks every thread."""

import os
import time

import fixed_run
import torch

job = fixed_run.train()
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Its lines hold the time.
with torch.autograd.profiler.profile(use_kineto=True, with_stack=True) as profile:
    job.step()
    time.sleep(1.2)  # Longer than a heartbeat.
print([event.name for event in profile.function_events if event.name.startswith("aten::")])
profile.export_chrome_trace("trace.json")
with open("trace.json") as trace:
    print("saw the heartbeat:", "_heartbeat" in trace.read())
