"""Options that several commands share."""

from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from gpuprof_client.client import Client
from gpuprof_protos.errors import GpuprofError, UsageError

Value = TypeVar("Value")


def _completer(names: Callable[[Client], set[str]]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        try:
            with Client() as client:
                return sorted(
                    name for name in names(client) if name.startswith(incomplete) and name.isprintable()
                )
        except GpuprofError:
            return []

    return complete


_jobs = _completer(lambda client: {rank.job_id for rank in client.list_ranks()})
complete_capture_id = _completer(lambda client: {capture.capture_id for capture in client.captures()})

Job = Annotated[
    str | None,
    typer.Option("--job", metavar="NAME", help="Which job, if there are several.", autocompletion=_jobs),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


def parsed(flag: str, parse: Callable[[str], Value], text: str) -> Value:
    try:
        return parse(text)
    except UsageError as error:
        raise UsageError(f"in {flag}, {error}") from error
