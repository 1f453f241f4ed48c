"""Compile the NCCL plugin. Usage: python nccl/compiling.py, which puts it into this checkout's package."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "src"
IN_PACKAGE = "gpuprof_protos/libnccl-profiler-gpuprof.so"
IN_CHECKOUT = SOURCES.parents[1] / "protos" / IN_PACKAGE

LANGUAGE = ["-std=c11", "-D_GNU_SOURCE", "-O2", "-pthread"]
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wstrict-prototypes", "-Werror"]
# NCCL closes the library with its last communicator. nodelete keeps our thread's code, and the counts.
_LIBRARY = ["-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,nodelete,-z,now,-z,relro,--as-needed"]


class CompileError(Exception):
    pass


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    raise CompileError(f"there is no C compiler {chosen[0]}" if chosen else "there is no C compiler")


def run_compiler(arguments: Sequence[str | Path], destination: Path) -> None:
    """Renames the result into place, because overwriting a library crashes the jobs that have it loaded."""
    temporary = destination.with_name(f".{destination.name}.{os.getpid()}.tmp")
    command = [*compiler(), *LANGUAGE, *WARNINGS, *map(str, arguments), "-o", str(temporary)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise CompileError(f"{command[0]} failed:\n{done.stderr}")
        temporary.replace(destination)
    except OSError as error:
        raise CompileError(f"{command[0]} could not be run: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def compile_plugin(destination: Path, extra_flags: Sequence[str] = ()) -> None:
    run_compiler([*_LIBRARY, *extra_flags, *sorted(SOURCES.glob("*.c"))], destination)


def compile_for_install(destination: Path, warn: Callable[[str], object]) -> None:
    """A new compiler's new warning should not cost a user the plugin."""
    try:
        compile_plugin(destination)
    except CompileError as error:
        compile_plugin(destination, ["-w"])
        warn(f"gpuprof's NCCL plugin was built in spite of warnings: {error}")


if __name__ == "__main__":
    try:
        compile_plugin(IN_CHECKOUT)
    except CompileError as error:
        sys.exit(f"the NCCL plugin was not built: {error}")
