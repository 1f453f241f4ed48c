"""Summarise a rank's trace on its own node, so that comparing ranks moves kilobytes."""

import contextlib
from pathlib import Path

from gpuprof_analysis import readers, summary_file
from gpuprof_analysis.rank_summary import shares
from gpuprof_daemon import latest_shares
from gpuprof_protos.files import write_atomically
from gpuprof_protos.manifest import Manifest, RankResult, file_names


def write_summary(manifest: Manifest, result: RankResult, directory: Path, page: Path) -> Path:
    names = file_names(result.rank, manifest.backend)
    summary = readers.summarize(directory / names["trace"])
    figures = summary.figures
    # An nsys export has none of these.
    figures.rank, figures.host, figures.world_size = result.rank, result.host, manifest.world_size
    write_atomically(directory / names["summary"], summary_file.encode(summary))
    if figures.breakdown and (parts := shares(summary)):
        with contextlib.suppress(OSError):
            latest_shares.put(page, latest_shares.Shares(manifest.created_at, figures.breakdown.basis, parts))
    return directory / names["summary"]
