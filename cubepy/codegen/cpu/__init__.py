"""The back end for CPUs: native code, in which the units of a plane are SIMD lanes."""
