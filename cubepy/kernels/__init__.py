"""Ready-made kernels, written in cubepy, for every client.

Each function takes tensors or other libraries' arrays, and `out=`, and returns a `Tensor`.
"""

__all__: list[str] = []
