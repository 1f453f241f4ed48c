"""Leaves a forked child that outlives it."""

import os
import time

import toy

job = toy.Toy()
job.step()
if os.fork() == 0:
    while os.path.isdir("run") and not toy.told("stop"):
        time.sleep(0.05)
    os._exit(0)
toy.train(job)
