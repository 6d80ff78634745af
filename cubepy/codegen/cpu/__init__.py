"""The back end for CPUs: native code, in which the units of a plane are SIMD lanes.

Each file adds one thing to the class of the one before: `polling`, `simd`, `memory` and `planes`,
`scatters`, `atomics`, `compaction`, `barriers`, and `emitter`, which is the entry point.
"""

# A global of each object file, which starts null. A host may store in it a function
# `bool poll(void *arguments)`, which the kernel then calls often, and leaves if it gives true.
POLL_SYMBOL = "cubepy_poll"
