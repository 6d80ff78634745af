"""Carries out a schedule on a nest, for a GPU: small transforms that compose.

`emit` applies them in order: `privatise`, `edges`, `stage`, `spread`, `jam`. None of them chooses
anything, and each must keep the kernel's meaning under any schedule that it accepts.
"""
