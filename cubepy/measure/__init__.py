"""Measures running kernels: `cubepy.bench` and `cubepy.profile`."""
