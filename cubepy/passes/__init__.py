"""Analyses of the IR, and rewrites from IR to IR. Each rewrite gives a new function."""
