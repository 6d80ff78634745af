"""Shares memory with other array libraries: NumPy, torch, and any that speak DLPack or the CUDA
array interface.

`importing` makes tensors of their arrays and `exporting` does the reverse. Neither copies, so both
keep cubepy's work in order with the other library's stream. `host_arrays` does copy, for a launch
on a device that cannot read host memory.
"""
