"""The scheduler's transforms for CPUs, whose planes are the SIMD lanes of one thread."""
