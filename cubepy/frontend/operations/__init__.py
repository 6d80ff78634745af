"""Python's operations on a value of any kind: attributes, subscripts, operators, calls, iteration.

Each does what is common to all values, and leaves the rest to `core.handlers`. `memory` and
`records` are the loads, stores and field accesses that the kinds of value are built on.
"""
