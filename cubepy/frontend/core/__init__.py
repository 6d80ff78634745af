"""The state of a lowering, the types of numbers, and SSA construction for branches and loops."""
