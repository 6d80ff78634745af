"""The built-ins that only CUDA has."""
