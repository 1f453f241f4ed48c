"""How much work a batch is, from its shapes alone."""

from collections import UserDict
from typing import Any

from torch import Tensor

from gpuprof_agent.runtime import torch_private

# A batch is a few tensors, in a container or two. The limits keep a list of a thousand samples cheap.
_MOST_ITEMS, _DEEPEST = 16, 3


@torch_private.hidden_from_dynamo
def elements_in(batch: object) -> int:
    """The elements of its plain tensors. It reads no value, and runs none of the job's own code."""
    if not torch_private.torch_function_mode_is_on():
        return _count(batch, _DEEPEST)
    with torch_private.without_torch_function():
        return _count(batch, _DEEPEST)


def _count(value: Any, depth: int) -> int:
    kind = type(value)
    if kind is Tensor:
        return value.numel()  # type: ignore[no-any-return]
    items, total = value if kind is tuple or kind is list else _items_of(value), 0
    if not (depth and items):
        return 0
    for item in (counted := items[:_MOST_ITEMS]):
        total += item.numel() if type(item) is Tensor else _count(item, depth - 1)
    return total * len(items) // len(counted)


def _items_of(value: Any) -> list[object]:
    if UserDict in type(value).__mro__:  # As the batches of transformers' tokenizers are.
        value = object.__getattribute__(value, "__dict__").get("data")
    # Through the base class, since a subclass's own methods are the job's code.
    if issubclass(kind := type(value), dict):
        return list(dict.values(value))
    if issubclass(kind, list):
        return list.copy(value)
    return list(tuple.__iter__(value)) if issubclass(kind, tuple) else []
