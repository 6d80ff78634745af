"""The back end for NVIDIA GPUs: PTX, through LLVM's NVPTX target."""
