import importlib.util
import os
import signal
from pathlib import Path

import click

from gpuprof_client import terminal
from gpuprof_client.commands.options import parsed_by
from gpuprof_protos import places
from gpuprof_protos.errors import GpuprofError, UsageError, describe
from gpuprof_protos.names import MAX_JOB_ID_LENGTH, parse_step_function

# As a shell gives them.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def _checked_function(text: str) -> str:
    parse_step_function(text)
    return text


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--job", metavar="NAME", help="Name the job. By default it takes the launcher's id.")
@click.option(
    "--step-on",
    metavar="pkg.mod:Class.method",
    callback=parsed_by(_checked_function),
    help="End a step whenever this function returns.",
)
@click.argument("arguments", nargs=-1, metavar="-- COMMAND...")
def command(job: str | None, step_on: str | None, arguments: tuple[str, ...]) -> int:
    """Run a command with the agent in each of its ranks.

    The script needs no change, and nothing is profiled until you ask.

    \b
    gpuprof-ctl run --job llama -- torchrun --nproc-per-node 4 train.py
    """
    if not arguments:
        raise UsageError(
            "there is no command to run; write it after --, as in `gpuprof-ctl run -- python train.py`"
        )
    environment = _environment(job, step_on)
    places.check_runtime_dir(places.runtime_dirs()[0], create=True)
    places.check_data_dir(places.data_dir())
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # Replacing this process leaves the command's signals and exit code exactly as they would be.
        os.execvpe(arguments[0], arguments, environment)
    except (OSError, ValueError) as error:
        reason = describe(error) if isinstance(error, OSError) else error
        hint = (
            f"try `-- python {arguments[0]}`" if arguments[0].endswith(".py") else "check its name and PATH"
        )
        terminal.note(f"gpuprof-ctl: cannot run {arguments[0]!r}: {reason}; {hint}")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def _environment(job: str | None, step_on: str | None) -> dict[str, str]:
    environment = dict(os.environ)
    if job is not None:
        if not 0 < len(job.strip()) <= len(job) <= MAX_JOB_ID_LENGTH:
            raise UsageError(f"--job needs a name of 1 to {MAX_JOB_ID_LENGTH} characters")
        environment["GPUPROF_JOB"] = job
    if step_on is not None:
        environment["GPUPROF_STEP_ON"] = step_on
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(_boot_folder()), os.environ.get("PYTHONPATH")])
    )
    # This reaches interpreters that ignore PYTHONPATH, and launchers that replace it.
    environment.setdefault("GPUPROF_ENABLE", "1")
    # The job may change its working directory.
    for variable in (places.RUNTIME_VARIABLE, places.DATA_VARIABLE):
        if environment.get(variable):
            environment[variable] = os.path.abspath(environment[variable])
    return environment


def _boot_folder() -> Path:
    spec = importlib.util.find_spec("gpuprof_agent")
    if spec is None or spec.origin is None:
        raise GpuprofError("the gpuprof_agent package is missing; install gpuprof-ctl again")
    return Path(spec.origin).parent / "boot"
