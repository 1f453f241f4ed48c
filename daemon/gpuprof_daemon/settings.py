"""gpuprofd's flags. Each can also come from a variable, such as GPUPROFD_WEB_LISTEN_ADDRESS."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from gpuprof_daemon.retention import Retention
from gpuprof_protos import __version__
from gpuprof_protos.errors import UsageError
from gpuprof_protos.units import parse_bytes, parse_seconds

Value = TypeVar("Value")

_FLAGS = {
    "web.listen-address": (
        "HOST:PORT",
        "127.0.0.1:9877",
        "where to serve /metrics; :PORT means every interface",
    ),
    "storage.max-size": ("SIZE", f"{Retention.max_bytes >> 30}GiB", "the quota for stored captures"),
    "storage.max-age": (
        "DURATION",
        f"{Retention.max_age_seconds / 86400:.0f}d",
        "how long captures are kept",
    ),
}


@dataclass(frozen=True)
class Settings:
    web_address: tuple[str, int]
    retention: Retention
    all_users: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `gpuprofd --help`")


def parse_settings(arguments: Sequence[str] | None = None) -> Settings:
    parser = _Parser(
        prog="gpuprofd",
        description="Serve this node's ranks and captures over gRPC, and their metrics to Prometheus.",
        epilog="Example: gpuprofd --web.listen-address :9877 --storage.max-size 50GiB",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpuprofd {__version__}")
    for flag, (metavar, default, purpose) in _FLAGS.items():
        parser.add_argument(
            f"--{flag}", dest=flag, metavar=metavar, help=f"{purpose} (default {default}; {_variable(flag)})"
        )
    parser.add_argument(
        "--all-users",
        dest="all-users",
        action="store_const",
        const="1",
        help=f"export every user's ranks, with a user label; needs root ({_variable('all-users')})",
    )
    given = vars(parser.parse_args(arguments))

    def value(flag: str, parse: Callable[[str], Value]) -> Value:
        default = _FLAGS[flag][1] if flag in _FLAGS else "0"
        source = _variable(flag) if given[flag] is None else f"--{flag}"
        try:
            return parse(os.environ.get(source) or default if given[flag] is None else given[flag])
        except UsageError as error:
            raise UsageError(f"in {source}, {error}") from error

    return Settings(
        value("web.listen-address", _parse_address),
        Retention(value("storage.max-size", parse_bytes), value("storage.max-age", parse_seconds)),
        value("all-users", _parse_switch),
    )


def _variable(flag: str) -> str:
    return "GPUPROFD_" + re.sub(r"\W", "_", flag).upper()


def _parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]*):([0-9]{1,5})", text.strip())
    if not match or int(match[2]) > 65535:
        raise UsageError(
            f"{text[:60]!r} is not an address; write it like 127.0.0.1:9877, [::1]:9877 or :9877"
        )
    return match[1].strip("[]") or "0.0.0.0", int(match[2])


def _parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"{text[:40]!r} is neither on nor off; write 1 or 0")
    return word in ("1", "true", "yes", "on")
