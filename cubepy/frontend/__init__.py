"""Lowers a Python function to typed SSA, given the facts about its arguments.

It is an abstract interpreter over the syntax tree: what is known at compile time is computed by
Python, and the rest emits IR. Each part imports only from those above it:

    syntax.py     a function's syntax tree, which `source_matching.py` finds
    core/         the state of a lowering, the types of numbers, branches and loops
    operations/   attributes, subscripts, operators, calls and iteration, for any value
    objects/      what those mean for each kind of value
    tiles/        the same for tiles, and the functions of `cubepy.tile`
    builtins/     the functions of Python, NumPy and cubepy
    python/       statements and expressions
    lower.py      the entry points
"""
