"""The WGSL back end, for WebGPU. `emitter` has its entry points.

It takes the IR that SPIR-V does, with no 64-bit type left in it. `cubepy.mjs` is the JavaScript
that launches what it emits, and is copied into each export.
"""
