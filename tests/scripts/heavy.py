"""Thousands of operators in every profiled step."""

import torch
import toy


def many_operators(recorded):
    for _ in range(0 if recorded is None else 1000):
        torch.ones(1)


toy.train(after_step=many_operators)
