"""Tell a file that is something else from a profile that is damaged."""

from gpuprof_protos.errors import FormatError


class NotAProfileError(FormatError):
    """In a folder, such a file is passed over."""
