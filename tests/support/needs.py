"""Things that a test may lack. It then skips, except in CI, where it fails."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from tests.support.machine import ROOT


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("GPUPROF_TEST_STRICT") else pytest.skip)(reason)


def program(name):
    need(shutil.which(name), f"needs {name} on PATH")
    return shutil.which(name)


def root():
    need(os.geteuid() == 0, "needs root")


def shared_file(relative):
    path = Path(os.environ.get("GPUPROF_TEST_DATA", ROOT.parent / "shared")) / relative
    need(path.exists(), f"needs {relative} under GPUPROF_TEST_DATA")
    return path


def module(name):
    need(importlib.util.find_spec(name), f"needs the package {name}")
