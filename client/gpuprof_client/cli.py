"""gpuprof-ctl: the list of commands, and the one place where errors are printed."""

import itertools
import logging
import os
import sys
from typing import Annotated, NoReturn

import typer

from gpuprof_client import terminal
from gpuprof_client.commands import cancel, capture, captures, demo, doctor, fetch, list_ranks, run
from gpuprof_protos import __version__
from gpuprof_protos.errors import GpuprofError, UsageError

_INTERRUPTED = 130
# typer has taken this class from click in some releases and from its own copy in others.
_TyperUsageError: type[Exception] = typer.BadParameter.__mro__[1]

app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command("run", context_settings={"allow_interspersed_args": False})(run.command)
app.command("list")(list_ranks.command)
app.command("capture")(capture.command)
app.command("captures")(captures.command)
app.command("fetch")(fetch.command)
app.command("cancel")(cancel.command)
app.command("doctor")(doctor.command)
app.command("demo")(demo.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpuprof-ctl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Profile exactly N steps of a running PyTorch job, on the ranks that you choose.

    \b
    gpuprof-ctl run -- torchrun --nproc-per-node 4 train.py
    gpuprof-ctl capture --ranks 0,3 --steps 20
    """


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.warn(record.getMessage())


def main() -> None:
    logging.getLogger("gpuprof").addHandler(_Warnings())
    try:
        status = typer.main.get_command(app)(sys.argv[1:] or ["--help"], "gpuprof-ctl", standalone_mode=False)
        sys.stdout.flush()
    except _TyperUsageError as error:
        context = getattr(error, "ctx", None)
        message = error.format_message().rstrip(".")  # type: ignore[attr-defined]
        _fail(
            f"{message}; see `{context.command_path if context else 'gpuprof-ctl'} --help`",
            UsageError.exit_code,
        )
    except GpuprofError as error:
        _fail(str(error), error.exit_code)
    except (KeyboardInterrupt, typer.Abort):
        _fail("interrupted", _INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    if status == _INTERRUPTED:  # What typer makes of KeyboardInterrupt.
        _fail("interrupted", _INTERRUPTED)
    sys.exit(status or 0)


def _fail(message: str, exit_code: int) -> NoReturn:
    ours = list(itertools.takewhile(lambda argument: argument != "--", sys.argv[1:]))
    if "--json" in ours and ours[0] != "run":
        terminal.print_json({"error": message})
    terminal.note(f"gpuprof-ctl: {message}")
    sys.exit(exit_code)
