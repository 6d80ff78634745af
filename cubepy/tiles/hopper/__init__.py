"""Matrix products of tiles on Hopper: warp specialisation, TMA copies and `wgmma`.

The TMA (Tensor Memory Accelerator) copies tiles between tensors and shared memory by itself.
`wgmma` is an asynchronous matrix instruction that a warpgroup, four planes, issues together.

`warp_specialization` is the entry point, and emits the consumers. `plan` decides which products and
loads qualify, `producer` emits the units that start the copies, and `ring_buffers` joins the two.
A right factor that the kernel computes goes through `transposition`, or else `written_factors`.
"""
