"""Python's syntax: how each kind of statement and expression is lowered."""
