"""Runs torch.profiler itself, in the relation to our window that the argument names."""

import json
import sys
import threading

import torch
import toy
from torch.profiler import profile, record_function, schedule

job = toy.Toy()


def report(profiler):
    profiler.export_chrome_trace("own.json")
    with open("own.json") as file:
        names = [event["name"] for event in json.load(file)["traceEvents"]]
    print(f"own trace has {names.count('own work')} ranges;")


def own_work():
    with record_function("own work"):
        torch.ones(2)


def until_recorded(steps):
    while not toy.being_profiled():
        job.step()
        toy.pace()
    for _ in range(steps):
        job.step()


def until_told(word):
    while not toy.told(word):
        job.step()
        toy.pace()


def before():
    with profile() as profiler:
        own_work()
        print("profiling")
        until_told("go on")
        own_work()
    report(profiler)


def warm_up():
    with profile(schedule=schedule(wait=0, warmup=1, active=1, repeat=1), on_trace_ready=report) as profiler:
        print("profiling")
        until_told("go on")
        profiler.step()
        own_work()
        own_work()
        profiler.step()


def during():
    until_recorded(3)
    with profile() as profiler:
        for _ in range(2):
            job.step()
            own_work()
    report(profiler)


def around():
    """Our window opens in the wait phase, and is still open when the warm-up begins."""
    with profile(schedule=schedule(wait=2, warmup=1, active=2, repeat=1), on_trace_ready=report) as profiler:
        until_recorded(1)
        for _ in range(6):
            job.step()
            own_work()
            profiler.step()


def other_thread():
    """The training thread cannot close our window, since it waits for the thread that profiles."""
    until_recorded(3)
    started, stepped = threading.Event(), threading.Event()

    def profile_here():
        with profile() as profiler:
            own_work()
            started.set()
            stepped.wait()
            own_work()
        report(profiler)

    thread = threading.Thread(target=profile_here)
    thread.start()
    started.wait()
    job.step()
    stepped.set()
    thread.join()


def warm_up_before_agent():
    with profile(schedule=schedule(wait=0, warmup=1, active=1, repeat=1), on_trace_ready=report) as profiler:
        import gpuprof_agent

        gpuprof_agent.start()
        until_recorded(3)
        profiler.step()
        own_work()
        own_work()
        profiler.step()


globals()[sys.argv[1]]()
toy.train(job)
