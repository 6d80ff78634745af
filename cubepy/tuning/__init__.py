"""`@autotune`: picks the fastest of a kernel's configs, and remembers it."""
