"""The back end for NVIDIA GPUs: PTX, through LLVM's NVPTX target.

The emitter is one class, built up by inheritance: `llvm.emitter`, then `intrinsics`, `matrices`,
`warpgroups` and `emitter`. `workarounds` then edits the text that LLVM gives.
"""
