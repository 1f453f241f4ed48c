"""Have the C library note the signal or exit status that ends this process. Without it, neither is known."""

import ctypes
import faulthandler
import os
import signal
import threading
from pathlib import Path

from gpuprof_agent import failure
from gpuprof_protos.system import nccl_plugin
from gpuprof_protos.text.units import OFF_WORDS

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
# Python shows its C handlers only by setting them for some signal. This one gets its default back at once.
_SPARE_SIGNAL = signal.SIGRTMAX - 3
_NO_FILE = 2**31 - 1


class DepartureNotes:
    def __init__(self, counters: memoryview, oom_counter: Path | None) -> None:
        self._library = _load()
        self._dumps_stacks = False
        self._takes_sigterm = os.environ.get("GPUPROF_NOTE_SIGTERM", "").strip().lower() not in OFF_WORDS
        if not self._library:
            return
        # A signal can come after Python has freed everything else.
        in_c = ctypes.c_char.from_buffer(counters)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(in_c))
        path = os.fsencode(oom_counter or "")
        self._library.gpuprof_departure_start(ctypes.byref(in_c), path, self._held_by_faulthandler())
        # faulthandler gives a spare stack only to its first user, which should be the main thread.
        # `current_thread` would give `attach`'s thread a name, and so renumber the job's later threads.
        if threading.get_ident() == threading.main_thread().ident and not _handler_of(_SPARE_SIGNAL):
            signal.signal(_SPARE_SIGNAL, lambda *_: None)
            self._library.gpuprof_departure_know_python(ctypes.c_void_p(_handler_of(_SPARE_SIGNAL)))
            signal.signal(_SPARE_SIGNAL, signal.SIG_DFL)
            faulthandler.register(_SPARE_SIGNAL, _NO_FILE, all_threads=False)
            self._library.gpuprof_departure_borrow_dumper(_SPARE_SIGNAL)
            self._dumps_stacks = True

    def listen(self) -> list[int]:
        """Take the signals that the job leaves alone, or no longer handles. Returns all that are noted."""
        heard = self._library.gpuprof_departure_listen(self._takes_sigterm) if self._library else 0
        return [number for number in range(heard.bit_length()) if heard >> number & 1]

    def write_to(self, descriptor: int) -> None:
        if self._dumps_stacks:
            faulthandler.register(_SPARE_SIGNAL, descriptor, all_threads=False)
        if self._library:
            self._library.gpuprof_departure_write_to(descriptor)

    def forget_python(self) -> None:
        """Dump no more stacks, because the interpreter is about to be taken apart."""
        self._dumps_stacks = False
        if self._library:
            self._library.gpuprof_departure_borrow_dumper(0)

    @staticmethod
    def _held_by_faulthandler() -> int:
        """A bit for each fault that faulthandler still has. It sets one function for all five."""
        handlers = {_handler_of(number) for number in _FAULTS}
        is_untouched = faulthandler.is_enabled() and len(handlers) == 1
        is_pythons = is_untouched and _library_of(*handlers) == _library_of(ctypes.pythonapi.Py_IncRef)
        return sum(1 << number for number in _FAULTS if is_pythons and not callable(signal.getsignal(number)))


def _load() -> ctypes.PyDLL | None:
    """Calls keep the GIL, so that the job's Python cannot set a handler in the middle of one."""
    with failure.ignoring(OSError, UnicodeError):
        library = ctypes.PyDLL(str(nccl_plugin.LIBRARY))
        if hasattr(library, "gpuprof_departure_start"):
            return library
    return None


def _handler_of(number: int) -> int:
    getsig = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return int(getsig(number))


def _library_of(function: object) -> int:
    """The address at which the function's library is loaded."""
    about = (ctypes.c_size_t * 4)()
    ctypes.PyDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), about)  # type: ignore[arg-type]
    return int(about[1])
