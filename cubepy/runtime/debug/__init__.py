"""The `debug` client: an interpreter of the IR that reports what other clients leave undefined.

Each IR value is a NumPy array with an item for each unit. `interpreter` runs the operations, and
`memory` and `races` watch the accesses.
"""
