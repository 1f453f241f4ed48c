"""Hugging Face's Trainer, with gradient accumulation. gpuprof's step is the trainer's global step.

gpuprof-ctl run -- python examples/hugging_face_trainer.py [--max-steps N] [--resume]
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--max-steps", type=int, default=100_000)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

config = GPT2Config(
    vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (256, 16))]
arguments = TrainingArguments(
    output_dir="checkpoints",
    max_steps=options.max_steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_steps=10_000,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model=GPT2LMHeadModel(config), args=arguments, train_dataset=texts)
trainer.train(resume_from_checkpoint=options.resume)
