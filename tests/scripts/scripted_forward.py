"""Scripts and compiles the very method that --step-on names."""

import functools

import torch


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x)


@functools.cache
def cached():
    return 1


cached.cache_clear()
model = Model()
for variant in (model, torch.jit.script(model), torch.compile(model, backend="eager", fullgraph=True)):
    assert variant(torch.ones(1)) == 1
