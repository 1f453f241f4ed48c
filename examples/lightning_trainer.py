"""Lightning, with gradient accumulation. gpuprof's step is the trainer's global step.

gpuprof-ctl run -- python examples/lightning_trainer.py [--max-steps N] [--resume]
"""

import argparse

import lightning
import torch
from tiny_task import CLASSES, FEATURES, STEPS, Classifier


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Classifier()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("--max-steps", type=int, default=STEPS)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

data = torch.utils.data.TensorDataset(torch.randn(256, FEATURES), torch.randint(CLASSES, (256,)))
trainer = lightning.Trainer(
    max_steps=options.max_steps,
    accumulate_grad_batches=2,
    devices=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
checkpoint = "checkpoints/last.ckpt"
trainer.fit(
    Task(), torch.utils.data.DataLoader(data, batch_size=8), ckpt_path=checkpoint if options.resume else None
)
trainer.save_checkpoint(checkpoint)
