from typing import Annotated

import typer

from gpuprof_client.commands.fetch import DEFAULT_OUTPUT


def command(
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="Where to leave the demo's traces.")
    ] = DEFAULT_OUTPUT,
) -> None:
    """Start a small 4-rank job and gpuprofd, capture two ranks, and clean up.

    \b
    gpuprof-ctl demo
    """
    from gpuprof_client.demo.show import run_demo

    raise typer.Exit(run_demo(output))
