import os
from dataclasses import asdict
from pathlib import Path

import click

from gpuprof_client import terminal
from gpuprof_client.commands.options import json_option
from gpuprof_client.profiles import summarize_path
from gpuprof_client.summary_view import print_summary


@click.command("report")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(readable=False))
@json_option
def command(paths: tuple[str, ...], as_json: bool) -> None:
    """Summarise Nsight Systems and nvprof profiles.

    Takes captures, folders, .sqlite and .nsys-rep files, and nvprof's logs and CSV.

    \b
    gpuprof-ctl report report1.nsys-rep
    """
    summaries = [summary for path in paths for summary in summarize_path(Path(os.path.abspath(path)))]
    if as_json:
        findings = [
            {
                "kind": "no_kernels",
                "ranks": [] if summary.rank is None else [summary.rank],
                "cause": "unknown",
                "summary": f"{summary.file} has no kernels",
                "evidence": summary.why_no_kernels,
            }
            for summary in summaries
            if summary.why_no_kernels
        ]
        terminal.print_json({"ranks": [asdict(summary) for summary in summaries], "findings": findings})
        return
    for index, summary in enumerate(summaries):
        if index:
            terminal.say()
        terminal.say(summary.file if summary.rank is None else f"Rank {summary.rank}: {summary.file}")
        print_summary(summary)
