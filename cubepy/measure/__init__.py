"""Measures running kernels: `cubepy.bench` and `cubepy.profile`.

Both see launches through `runtime.watching`, and time them by the device's own clock.
"""
