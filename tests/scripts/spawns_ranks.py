"""Starts its own ranks, with no launcher and no variables."""

import os
import sys

import torch
import toy


def rank_main(rank):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    toy.train()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method=sys.argv[1])
