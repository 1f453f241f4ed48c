"""Tell whether a descriptor is still ours. The job may have closed it, and have reused its number."""

import os

FileIdentity = tuple[int, int]


def identity_of(descriptor: int) -> FileIdentity:
    info = os.fstat(descriptor)
    return info.st_dev, info.st_ino


def status_if_same(descriptor: int, identity: FileIdentity) -> os.stat_result | None:
    try:
        info = os.fstat(descriptor)
    except OSError:
        return None
    return info if (info.st_dev, info.st_ino) == identity else None
