"""Python's operations on a value of any kind: attributes, subscripts, operators, calls, loops."""
