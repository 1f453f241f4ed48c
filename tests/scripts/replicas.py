"""Ranks that never wait for each other. The last one can be told to hang or to die inside a window."""

import os
import signal

import toy

job = toy.Toy()

for _ in range(500 * toy.rank()):
    job.step()


def misbehave(recorded):
    if toy.rank() == 1 and recorded == 2:
        if toy.told("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if toy.told("hang"):
            toy.wait_until_told("resume")


toy.train(job, misbehave)
