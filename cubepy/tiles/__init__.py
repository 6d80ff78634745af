"""Compiles a tile kernel, which describes one instance, to ordinary IR for units.

Each of these imports only from those above it:

    core        layouts and lowering for every tile operation but the matrix product
    matmul      matrix products on any target
    hopper      matrix products with Hopper's TMA and `wgmma`
    pipeline    the entry point, `lower_tiles`; `summary` describes its result for `explain`
"""
