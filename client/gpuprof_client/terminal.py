"""Write to the terminal. Results go to stdout, everything else to stderr, and names stay plain text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from gpuprof_protos.names import printable

_COLOURS = {
    "complete": "green",
    "ok": "green",
    "partial": "yellow",
    "truncated": "yellow",
    "cancelled": "yellow",
    "note": "yellow",
    "failed": "red",
    "problem": "red",
    "unresponsive": "red",
    "off": "red",
}


def print_json(value: dict[str, object]) -> None:
    print(json.dumps(value, indent=2))


def say(line: str = "") -> None:
    _write(line, sys.stdout)


def note(line: str) -> None:
    _write(line, sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, state_column: int) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        cells = [Text(_encodable("-" if cell is None else str(cell), sys.stdout)) for cell in row]
        cells[state_column].stylize(_COLOURS.get(cells[state_column].plain, ""))
        table.add_row(*cells)
    # Never cut or fold a cell: people copy ids and paths from here.
    console = Console(width=100_000)
    with console.capture() as rendered:
        console.print(table)
    for line in rendered.get().splitlines():
        print(line.rstrip(), flush=True)


def _write(line: str, stream: TextIO) -> None:
    print(_encodable(line, stream), file=stream, flush=True)


def _encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
