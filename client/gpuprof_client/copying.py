"""Copy a capture out of the nodes' stores, checking each trace on the way."""

import hashlib
import os
import tempfile
from pathlib import Path

from gpuprof_daemon.coordinator import Part, merge
from gpuprof_daemon.store import encode_manifest
from gpuprof_protos import manifest as manifest_format
from gpuprof_protos.errors import FormatError, GpuprofError, describe
from gpuprof_protos.files import private_opener, remove, write_atomically
from gpuprof_protos.manifest import report_name, trace_name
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
                    # The names are our own, so that nothing in a manifest chooses where we write.
                    result.trace = trace_name(result.rank, part.manifest.backend)
                    request = ReadTraceRequest(capture_id=capture_id, rank=result.rank)
                    _copy_file(part, request, directory / result.trace, result.trace_sha256)
                if result.report:
                    result.report = report_name(result.rank)
                    request = ReadTraceRequest(capture_id=capture_id, rank=result.rank, report=True)
                    _copy_file(part, request, directory / result.report, result.report_sha256)
        write_atomically(directory / manifest_format.FILE_NAME, encode_manifest(merge(parts)))
    except OSError as error:
        raise GpuprofError(
            f"cannot write to {directory}: {describe(error)}; "
            f"the capture is kept, so try `gpuprof-ctl fetch {capture_id} -o OTHER`"
        ) from error
    return directory


def _copy_file(part: Part, request: ReadTraceRequest, destination: Path, sha256: str | None) -> None:
    temporary = destination.with_name(f".{destination.name}.{os.getpid()}.tmp")
    digest = hashlib.sha256()
    try:
        with open(temporary, "wb", opener=private_opener) as file:
            for chunk in part.node.read_trace(request):
                digest.update(chunk.data)
                file.write(chunk.data)
        if digest.hexdigest() != sha256:
            raise FormatError(
                f"{part.directory / destination.name} has changed since it was checked; capture again"
            )
        temporary.replace(destination)
    finally:
        remove(temporary)
