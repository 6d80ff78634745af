"""Ready-made kernels, written in cubepy, for every client.

Each function takes tensors or other libraries' arrays, and `out=`, and returns a `Tensor`. The
kernels use only the public language; only `calls` and `plans`, on the host, see into the runtime.
"""

from cubepy.kernels.attention import attention
from cubepy.kernels.convolution import conv2d
from cubepy.kernels.counting import histogram
from cubepy.kernels.fourier import fft, fftn, ifft, ifftn, irfft, rfft
from cubepy.kernels.grouped_matmul import grouped_matmul
from cubepy.kernels.hash_grid import HashGrid
from cubepy.kernels.linear import linear
from cubepy.kernels.matmul import matmul
from cubepy.kernels.matrix_vector import matvec
from cubepy.kernels.nonzero import flatnonzero
from cubepy.kernels.normalisation import layer_norm, rms_norm, softmax
from cubepy.kernels.quantization import Quantized, dequantize, quantize
from cubepy.kernels.random_numbers import (
    random_normal,
    random_normal_at,
    random_uniform,
    random_uniform_at,
)
from cubepy.kernels.reductions import argmax, argmin, max, min, sum
from cubepy.kernels.scans import cumsum
from cubepy.kernels.selection import take
from cubepy.kernels.sorting import argsort, sort
from cubepy.kernels.sparse import csr_matvec
from cubepy.kernels.top_k import topk
from cubepy.kernels.transposition import transpose

__all__ = [
    "HashGrid",
    "Quantized",
    "argmax",
    "argmin",
    "argsort",
    "attention",
    "conv2d",
    "csr_matvec",
    "cumsum",
    "dequantize",
    "fft",
    "fftn",
    "flatnonzero",
    "grouped_matmul",
    "histogram",
    "ifft",
    "ifftn",
    "irfft",
    "layer_norm",
    "linear",
    "matmul",
    "matvec",
    "max",
    "min",
    "quantize",
    "random_normal",
    "random_normal_at",
    "random_uniform",
    "random_uniform_at",
    "rfft",
    "rms_norm",
    "softmax",
    "sort",
    "sum",
    "take",
    "topk",
    "transpose",
]
