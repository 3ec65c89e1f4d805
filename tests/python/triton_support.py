"""Triton finds a kernel's names in its module, which only a machine with a GPU imports."""

import triton
import triton.language as tl


@triton.jit
def store_one(address):
    tl.store(address, 1.0)
