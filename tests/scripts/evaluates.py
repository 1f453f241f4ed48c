"""Runs a long evaluation, with no step in it, once two steps of a window have been recorded."""

import torch
import toy


def evaluate(recorded):
    if recorded == 2:
        while not toy.told("evaluated"):
            for _ in range(200):
                torch.ones(1)
            toy.pace()
        for _ in range(100_000):
            torch.zeros(1)


toy.train(after_step=evaluate)
