"""LLVM IR as text, for NVIDIA GPUs and for the CPU."""
