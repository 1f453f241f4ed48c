import sys
from typing import Annotated

import typer

from gpuprof_client import terminal
from gpuprof_client.capture_view import EXIT_CODES, LiveProgress, show_result
from gpuprof_client.client import Client
from gpuprof_client.commands.options import Job, Json, parsed
from gpuprof_client.results import Capture
from gpuprof_protos.errors import GpuprofError, UsageError
from gpuprof_protos.manifest import CaptureOptions
from gpuprof_protos.ranks import name_ranks, parse_ranks
from gpuprof_protos.units import parse_bytes, parse_seconds

_INTERRUPTED = 130


def command(
    job: Job = None,
    ranks: Annotated[str, typer.Option(metavar="0,3|0-7|all", help="Which ranks to record.")] = "all",
    steps: Annotated[int | None, typer.Option(metavar="N", help="How many steps to record.")] = None,
    duration: Annotated[
        str | None,
        typer.Option(metavar="5s", help="Instead of --steps: this long, rounded up to whole steps."),
    ] = None,
    at_step: Annotated[
        int | None, typer.Option(metavar="K", help="Begin with step K, not as soon as possible.")
    ] = None,
    backend: Annotated[str, typer.Option(metavar="auto|torch", help="Which profiler to use.")] = "auto",
    shapes: Annotated[bool, typer.Option("--shapes", help="Record operators' input shapes.")] = False,
    stacks: Annotated[bool, typer.Option("--stacks", help="Record Python calls.")] = False,
    memory: Annotated[bool, typer.Option("--memory", help="Record tensor allocations.")] = False,
    light: Annotated[
        bool, typer.Option("--light", help="Record only device activity and user ranges.")
    ] = False,
    max_stall: Annotated[
        str, typer.Option(metavar="TIME", help="End early rather than pause the job for longer than this.")
    ] = "30s",
    max_memory: Annotated[
        str, typer.Option(metavar="SIZE", help="End early rather than take more of a rank's memory.")
    ] = "2GiB",
    cupti_teardown: Annotated[
        bool, typer.Option("--cupti-teardown", help="Detach CUPTI afterwards. Refused with CUDA graphs.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="Give up on a rank that makes no progress for this long.")
    ] = "60s",
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="Copy the capture to DIR/CAPTURE_ID.")
    ] = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Return as soon as the ranks are armed.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Record the same steps on the chosen ranks of a running job.

    Ctrl-C cancels. Exits with 0 if every rank is complete, 3 if only some traces or steps were saved,
    and 1 if none.

    \b
    gpuprof-ctl capture --ranks 0,3 --steps 20
    """
    _check_backend(backend)
    options = CaptureOptions(
        shapes=shapes,
        stacks=stacks,
        memory=memory,
        light=light,
        cupti_teardown=cupti_teardown,
        max_stall_seconds=parsed("--max-stall", parse_seconds, max_stall),
        max_memory_bytes=parsed("--max-memory", parse_bytes, max_memory),
        timeout_seconds=parsed("--timeout", parse_seconds, timeout),
    )
    chosen = parsed("--ranks", parse_ranks, ranks)
    duration_seconds = None if duration is None else parsed("--duration", parse_seconds, duration)
    progress = LiveProgress()
    try:
        with Client() as client, progress:
            capture = client.capture(
                job=job,
                ranks=chosen,
                steps=steps,
                duration_seconds=duration_seconds,
                at_step=at_step,
                options=options,
                output=output,
                wait=not no_wait,
                on_progress=progress,
            )
    except KeyboardInterrupt:
        if not progress.latest or not progress.latest.finished:
            raise
        show_result(progress.latest, as_json=as_json)
        sys.exit(_INTERRUPTED)
    show_result(capture, as_json=as_json)
    if chosen is None:
        _warn_of_absent_ranks(capture)
    raise typer.Exit(EXIT_CODES.get(capture.state, 0))


def _check_backend(backend: str) -> None:
    if backend == "cuda":
        raise GpuprofError("this release cannot drive Nsight Systems (--backend cuda); use --backend torch")
    if backend not in ("auto", "torch"):
        raise UsageError(f"there is no backend {backend[:40]!r}; use auto or torch")


def _warn_of_absent_ranks(capture: Capture) -> None:
    if len(capture.ranks) < capture.world_size:
        here = name_ranks(result.rank for result in capture.ranks)
        terminal.warn(f"the job has {capture.world_size} ranks, but only {here} could be found on this node")
