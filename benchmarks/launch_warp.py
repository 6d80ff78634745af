"""The peer of `launch.py` in Warp."""

import warp as wp


@wp.kernel
def multiply(x: wp.array(dtype=float), w: wp.array(dtype=float), out: wp.array(dtype=float)):
    i = wp.tid()
    out[i] = x[i] * w[i]


def launcher(x, w, out):
    return lambda: wp.launch(multiply, dim=len(out), inputs=[x, w, out], device="cpu")
