"""Find the profiles under the paths that a user gave, and read each with the reader that it needs."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpuprof_analysis import nsys_sqlite, text_reports
from gpuprof_analysis.summary import Summary
from gpuprof_daemon.nsys_tool import export_sqlite, find_nsys
from gpuprof_daemon.store import decode_manifest
from gpuprof_protos import manifest as manifest_format
from gpuprof_protos.errors import FormatError, GpuprofError, NotFoundError, describe

_REPORT_SUFFIXES = (".nsys-rep", ".qdrep")
_TORCH_SUFFIXES = (".json", ".gz", ".zst")


def summarize_path(path: Path) -> list[Summary]:
    try:
        found = list(_profiles_in(path)) if path.is_dir() else [(path, None)]
    except OSError as error:
        raise GpuprofError(f"cannot read {path}: {describe(error)}") from error
    if not found:
        raise NotFoundError(f"{path} holds no capture, .sqlite or .nsys-rep; name nvprof logs one by one")
    summaries = []
    for file, rank in found:
        summaries.append(summarize_file(file))
        summaries[-1].rank = rank
    return summaries


def summarize_file(path: Path) -> Summary:
    try:
        if path.suffix in _REPORT_SUFFIXES:
            return _summarize_report(path)
        with path.open("rb") as file:
            is_database = file.read(len(nsys_sqlite.MAGIC)) == nsys_sqlite.MAGIC
        if path.suffix in _TORCH_SUFFIXES and not is_database:
            raise FormatError(
                "this release reads only nsys and nvprof files; open it at https://ui.perfetto.dev"
            )
        return (nsys_sqlite if is_database else text_reports).summarize(path)  # type: ignore[no-any-return]
    except OSError as error:
        raise GpuprofError(f"cannot read {path}: {describe(error)}") from error
    except FormatError as error:
        raise FormatError(f"cannot read {path}: {error}") from error


def _summarize_report(path: Path) -> Summary:
    if not path.stat().st_size:
        raise FormatError("it is empty; nsys may still be writing it")
    with tempfile.TemporaryDirectory(prefix="gpuprof-") as scratch:
        export = Path(scratch) / "export.sqlite"
        export_sqlite(find_nsys(), path, export)
        summary = nsys_sqlite.summarize(export)
    summary.file = str(path)
    return summary


def _profiles_in(directory: Path) -> Iterator[tuple[Path, int | None]]:
    """Each with its rank, where a manifest gives it."""
    if (directory / manifest_format.FILE_NAME).is_file():
        manifest = decode_manifest((directory / manifest_format.FILE_NAME).read_bytes())
        yield from (
            (directory / Path(result.trace).name, result.rank) for result in manifest.ranks if result.trace
        )
        return
    for path in sorted(directory.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from _profiles_in(path)
        elif path.suffix == ".sqlite" or (
            path.suffix in _REPORT_SUFFIXES and not path.with_suffix(".sqlite").exists()
        ):
            yield path, None
