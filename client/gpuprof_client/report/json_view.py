"""Print a large answer as JSON. The standard library indents in Python, which takes seconds at 512 ranks."""

import json

import msgspec


def print_json(answer: dict[str, object]) -> None:
    # Through json, whose ASCII output suits any terminal and any path.
    text = json.dumps(msgspec.to_builtins(answer))
    try:
        text = msgspec.json.format(text, indent=2)
    except msgspec.DecodeError:  # A path that is not UTF-8.
        text = json.dumps(json.loads(text), indent=2)
    print(text, flush=True)
