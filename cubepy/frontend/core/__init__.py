"""The state of a lowering, the types of numbers, and SSA construction for branches and loops.

Start with `values`, `context` and `handlers`. `flow`, `loops` and `flattening` carry values through
control flow. `aliases`, `may_alias` and `lost_changes` find the programs that rely on Python's
references in a way that a kernel's copies cannot follow, so that they are refused.
"""
