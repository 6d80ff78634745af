"""Ready-made kernels, written in cubepy, for every client.

Each function takes tensors or other libraries' arrays, and `out=`, and returns a `Tensor`.
"""

from cubepy.kernels.attention import attention
from cubepy.kernels.matmul import matmul

__all__ = ["attention", "matmul"]
