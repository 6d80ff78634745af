"""The peer of `launch.py` in Triton, alone in a file so that timing it imports nothing else."""

import triton
import triton.language as tl


@triton.jit
def multiply(x, w, out, n: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    inside = at < n
    tl.store(out + at, tl.load(x + at, inside) * tl.load(w + at, inside), inside)
