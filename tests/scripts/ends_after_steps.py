"""Ends by itself, and says which threads it had."""

import os
import threading

import toy

job = toy.Toy()
toy.train(job, lambda _: job.steps == int(os.environ.get("STEPS", 20)))
print("threads", sorted(thread.name for thread in threading.enumerate()))
