"""One file for each kind of value, with its attributes, subscripts and operators."""
