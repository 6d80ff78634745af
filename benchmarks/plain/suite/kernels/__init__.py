"""The suite's kernels, as a beginner would write them. Every module here is imported."""
