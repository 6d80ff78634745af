"""Kernels as a beginner writes them, beside their peers."""
