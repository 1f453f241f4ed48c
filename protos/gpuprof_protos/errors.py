"""The errors that users are meant to see. Each names its cause and the next thing to do."""


class GpuprofError(Exception):
    """The operation failed."""

    exit_code = 1


class UsageError(GpuprofError):
    """The request is malformed or ambiguous."""

    exit_code = 2


class NotFoundError(GpuprofError):
    """There is no such job, rank or capture."""


class BusyError(GpuprofError):
    """A rank is already being profiled."""


class UnreachableError(GpuprofError):
    """A node does not answer, or refuses the connection. The message names it."""


class FormatError(GpuprofError):
    """A page, manifest or trace is damaged, or is of a newer version."""


def describe(error: OSError) -> str:
    """The operating system's reason, without Python's decoration."""
    return error.strerror or str(error)
