"""Fails once when told to, so that torchrun starts it again."""

import os
import sys

import toy

first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
toy.train(after_step=lambda _: first_attempt and toy.told("fail") and sys.exit(1))
