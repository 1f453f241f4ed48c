import contextlib
import signal

import pytest
from hypothesis import HealthCheck, settings

from gpuprof_client import Client
from tests.support.machine import Machine

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell makes background commands ignore Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def machine(monkeypatch):
    with contextlib.closing(Machine()) as machine:
        machine.adopt_environment(monkeypatch)
        yield machine


@pytest.fixture
def client(machine):
    with Client() as client:
        yield client


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
