"""Copy a capture out of the nodes' stores, checking each trace on the way."""

import hashlib
import os
import tempfile
from pathlib import Path

from gpuprof_daemon.coordinator import Part, merge
from gpuprof_daemon.store import encode_manifest, trace_name
from gpuprof_protos import manifest as manifest_format
from gpuprof_protos.errors import FormatError, GpuprofError, describe
from gpuprof_protos.files import private_opener, remove, write_atomically
from gpuprof_protos.manifest import RankResult
from gpuprof_protos.v1.node_pb2 import ReadTraceRequest


def check_writable(output: Path) -> None:
    """So that a bad -o fails before the job is disturbed. Creates nothing that lasts."""
    try:
        existing = next(path for path in (output, *output.parents) if os.path.lexists(path))
        tempfile.NamedTemporaryFile(dir=existing).close()
    except OSError as error:
        raise GpuprofError(
            f"cannot write to {output}: {describe(error)}; give -o another directory"
        ) from error


def copy_capture(capture_id: str, parts: list[Part], output: Path) -> Path:
    directory = output / capture_id
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for part in parts:
            for result in part.manifest.ranks:
                if result.trace:
                    _copy_trace(capture_id, part, result, directory)
        write_atomically(directory / manifest_format.FILE_NAME, encode_manifest(merge(parts)))
    except OSError as error:
        raise GpuprofError(
            f"cannot write to {directory}: {describe(error)}; "
            f"the capture is kept, so try `gpuprof-ctl fetch {capture_id} -o OTHER`"
        ) from error
    return directory


def _copy_trace(capture_id: str, part: Part, result: RankResult, directory: Path) -> None:
    # The name is our own, so that nothing in a manifest chooses where we write.
    result.trace = trace_name(result.rank)
    temporary = directory / f".{result.trace}.{os.getpid()}.tmp"
    digest = hashlib.sha256()
    try:
        with open(temporary, "wb", opener=private_opener) as file:
            for chunk in part.node.read_trace(ReadTraceRequest(capture_id=capture_id, rank=result.rank)):
                digest.update(chunk.data)
                file.write(chunk.data)
        if digest.hexdigest() != result.trace_sha256:
            raise FormatError(
                f"{part.directory / result.trace} has changed since it was checked; capture again"
            )
        temporary.replace(directory / result.trace)
    finally:
        remove(temporary)
