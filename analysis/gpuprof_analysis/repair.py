"""Mend an event in which torch wrote a name or an argument without escaping it."""

import json
import re

from gpuprof_protos.errors import FormatError

# The exporter always writes the name just before the pid, and the arguments last.
_NAME = re.compile(r'("name": )"(.*?)"(,\s*"pid": )', re.DOTALL)
_ARGUMENTS = re.compile(r'("args": )(\{.*\})(\s*\}\s*)$', re.DOTALL)


def repair_event(event: bytes) -> bytes:
    """Valid JSON on one line. Arguments that cannot be understood are kept as text."""
    text = event.decode(errors="replace")
    named = _NAME.sub(lambda match: match[1] + json.dumps(match[2]) + match[3], text, count=1)
    for candidate in (named, _quote_arguments(named), _quote_arguments(text)):
        try:
            return json.dumps(json.loads(candidate, strict=False), allow_nan=False).encode()
        except (ValueError, RecursionError):
            continue
    raise FormatError(f"an event is malformed beyond repair: {' '.join(text.split())[:120]}")


def _quote_arguments(text: str) -> str:
    return _ARGUMENTS.sub(
        lambda match: match[1] + json.dumps({"unparsed": match[2]}) + match[3], text, count=1
    )
