"""The client for NVIDIA GPUs, through the driver alone."""
