"""The functions of Python, NumPy and cubepy that a kernel can call with run-time values."""
