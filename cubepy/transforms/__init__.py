"""Rewrites from IR to IR that suit any target: dead code, `fma`, loop forms, narrowing."""
