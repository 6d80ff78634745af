"""Rewrites the IR until a back end can emit all of it: checks, barriers, atomics, planes, storage.

These passes are needed for correctness, not for speed. `pipeline` lists them in order.
"""
