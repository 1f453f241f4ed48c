"""Runs an example unchanged, with the trainer's own step number written into each forward pass."""

import gc
import runpy
import sys
from pathlib import Path

import torch
from torch.profiler import record_function

trainer = None


def label(module, inputs):
    global trainer
    trainer = trainer or next(item for item in gc.get_objects() if type(item).__name__ == "Trainer")
    completed = trainer.global_step if hasattr(trainer, "global_step") else trainer.state.global_step
    with record_function(f"trainer step {completed + 1}"):
        pass


torch.nn.modules.module.register_module_forward_pre_hook(label)
sys.argv = sys.argv[1:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
