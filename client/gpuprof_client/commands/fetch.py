from typing import Annotated

import typer

from gpuprof_client.capture_view import EXIT_CODES, LiveProgress, show_result
from gpuprof_client.client import Client
from gpuprof_client.commands.options import Job, Json, complete_capture_id
from gpuprof_protos.errors import NotFoundError

DEFAULT_OUTPUT = "gpuprof-captures"


def command(
    capture_id: Annotated[
        str | None, typer.Argument(help="By default, the newest.", autocompletion=complete_capture_id)
    ] = None,
    job: Job = None,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="Copy the capture to DIR/CAPTURE_ID.")
    ] = DEFAULT_OUTPUT,
    as_json: Json = False,
) -> None:
    """Wait for a capture, and copy it out of reach of the quota.

    \b
    gpuprof-ctl fetch -o traces
    """
    with Client() as client, LiveProgress() as progress:
        if capture_id is None:
            stored = client.captures(job)
            if not stored:
                raise NotFoundError(
                    "there is no capture to fetch; take one with `gpuprof-ctl capture --steps 20`"
                )
            capture_id = stored[-1].capture_id
        capture = client.fetch(capture_id, output, progress)
    show_result(capture, as_json=as_json)
    raise typer.Exit(EXIT_CODES.get(capture.state, 0))
