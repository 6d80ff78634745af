"""Predicts a schedule's time on a GPU, without building any code.

`table` lists a nest's accesses and loops, and `options` what a schedule may do with them. `traffic`
and `usage` count what a schedule uses, and `model` weighs the counts.
"""
