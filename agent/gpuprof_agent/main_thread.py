"""Ask the main thread to run a function between two of its bytecodes, as it would a signal handler."""

import ctypes
from collections.abc import Callable

from gpuprof_agent import torch_private

# Its own handle, so that nothing is changed on the one that the job may use.
_python = ctypes.PyDLL(None)


class Errand:
    """Must live as long as the process: the interpreter holds no reference while it waits."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        self._waiting = False

    def request(self) -> None:
        if not self._waiting:
            self._waiting = True
            # PyObject_IsTrue has the signature of a pending call, and unlike a ctypes callback it lets
            # through what the job's signal handlers raise.
            if _python.Py_AddPendingCall(_python.PyObject_IsTrue, ctypes.py_object(self)):
                self._waiting = False

    @torch_private.hidden_from_dynamo
    def __bool__(self) -> bool:
        self._waiting = False
        self._function()
        return False
