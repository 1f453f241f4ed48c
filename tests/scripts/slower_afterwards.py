"""Stays slower once it has been profiled, as a job can while CUPTI stays attached."""

import time

import toy

profiled = False


def slow_down(recorded):
    global profiled
    profiled = profiled or recorded is not None
    time.sleep(0.25 if profiled else 0)


toy.train(after_step=slow_down)
