"""When told to, blocks in C with the GIL held until a byte arrives on the FIFO `release`."""

import ctypes
import os

import toy


def block(_):
    if toy.told("block"):
        os.remove("block")
        fifo = os.open("release", os.O_RDWR)
        print("blocking")
        ctypes.PyDLL(None).read(fifo, ctypes.create_string_buffer(1), 1)


toy.train(after_step=block)
