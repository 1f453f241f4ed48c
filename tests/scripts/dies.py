"""A data-parallel job in which one rank dies. Usage: dies.py WAY RANK STEP, where WAY names a function.

With DEVICE=cuda it uses NCCL. SPAWN=N starts N ranks with `mp.spawn`. Only the first attempt dies.
With WHEN_TOLD=1 it trains on past STEP until the file `die` exists, and writes its last step into that file.
"""

import contextlib
import ctypes
import datetime
import faulthandler
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import toy

DEVICE = os.environ.get("DEVICE", "cpu")


def exception():
    raise ValueError("corrupt sample 8812")


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def abort_on_another_thread():
    worker = threading.Thread(target=abort)
    worker.start()
    worker.join()


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def terminated():
    subprocess.run([sys.executable, "-I", "-S", "-c", f"import os; os.kill({os.getpid()}, 15)"])
    time.sleep(60)


def terminates_itself():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def out_of_memory():
    torch.empty(1 << 48, dtype=torch.uint8, device=DEVICE)


def caught_then_exit():
    try:
        exception()
    except ValueError:
        sys.exit(1)


def slow_clean_up():
    """Its peers fail before it has written its last word."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        exception()
    finally:
        dist.destroy_process_group()
        time.sleep(1)


def bare_exit():
    raise SystemExit(7)


def hang():
    time.sleep(3600)


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        exception()


def in_loader_worker():
    next(iter(torch.utils.data.DataLoader(Broken(), num_workers=1)))


def dump_core():
    resource.setrlimit(resource.RLIMIT_CORE, (1 << 20, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    ctypes.CFUNCTYPE(None)(0x1230)()


def install_handler_and_terminate():
    ctypes.CDLL("./handler.so").install()
    os.kill(os.getpid(), signal.SIGTERM)


def survives():
    with contextlib.suppress(RuntimeError):
        out_of_memory()
    with contextlib.suppress(SystemExit):
        caught_then_exit()


def wait_for_a_heartbeat():
    from gpuprof_agent.telemetry import latest_notes

    before = latest_notes.draft
    while latest_notes.draft is before:
        time.sleep(0.01)


def is_due(step, at_step):
    if not os.environ.get("WHEN_TOLD"):
        return step == at_step
    return step >= at_step and toy.told("die") and Path("die").write_text(str(step))


def train(rank, way, culprit, at_step):
    os.environ["RANK"] = str(rank)
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if os.environ.get("FAULTHANDLER") == "before":
        faulthandler.enable()
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 100)))
    store = dist.FileStore(f"store-{os.environ['GPUPROF_JOB']}-{attempt}")
    size = int(os.environ["WORLD_SIZE"])
    store.set(f"here {rank}", "")
    store.wait([f"here {each}" for each in range(size)])  # The timeout is too short for imports.
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if os.environ.get("FAULTHANDLER") == "after":
        faulthandler.enable()
    requests = []
    if os.environ.get("HANDLES_SIGTERM"):
        signal.signal(signal.SIGTERM, lambda number, frame: requests.append(number))
    weights = torch.ones(4, device=DEVICE, requires_grad=True)
    optimizer = toy.SGD([weights], lr=0.01)
    for step in range(1, int(os.environ.get("STEPS", 10**9)) + 1):
        weights.sum().backward()
        try:
            dist.all_reduce(weights.grad)
        except RuntimeError:
            if os.environ.get("FAILS_AFTER_A_HEARTBEAT"):
                wait_for_a_heartbeat()
            raise
        weights.grad[0].item()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.02)
        if requests and rank == 0:  # It leaves its peers in their next collective.
            print(f"stopped by {requests}")
            return
        if not attempt and str(rank) in culprit.split(",") and is_due(step, at_step):
            globals()[way]()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = (sys.argv[1], sys.argv[2], int(sys.argv[3]))
    if ranks := os.environ.get("SPAWN"):
        os.environ["WORLD_SIZE"] = ranks
        torch.multiprocessing.spawn(train, arguments, int(ranks))
    else:
        train(int(os.environ["RANK"]), *arguments)
