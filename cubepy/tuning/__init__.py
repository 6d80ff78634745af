"""`@autotune`: picks the fastest of a kernel's configs, and remembers it.

`decorator` has the public classes, which ask `tuner` for each launch's config (`configs`). It looks
in memory, then in the stored `records`, and else times the configs with `search`. `identity` says
when a stored result still applies.
"""
