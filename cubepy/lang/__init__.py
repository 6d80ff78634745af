"""The names that kernels use, typed and documented for editors. The frontend gives them meaning."""
