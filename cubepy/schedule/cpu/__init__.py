"""The scheduler's CPU half: a cube is one plane of SIMD lanes, which runs several rounds."""
