"""Give orders to jobs/transformer.py."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from tests.support.machine import BIN

JOBS = Path(__file__).with_name("jobs")


class DrivenJob:
    def __init__(self, *, with_agent: bool = True, name: str = "bench") -> None:
        wrapper = [str(BIN / "gpuprof-ctl"), "run", "--job", name, "--"] if with_agent else []
        self._popen = subprocess.Popen(
            [*wrapper, sys.executable, str(JOBS / "transformer.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.process = psutil.Process(self._popen.pid)
        self.ask("time_steps", 10)

    def ask(self, order: str, *arguments: object) -> Any:
        assert self._popen.stdin
        assert self._popen.stdout
        print(json.dumps([order, *arguments]), file=self._popen.stdin, flush=True)
        return json.loads(self._popen.stdout.readline())

    def __enter__(self) -> "DrivenJob":
        return self

    def __exit__(self, *_: object) -> None:
        self._popen.kill()
        self._popen.communicate()
