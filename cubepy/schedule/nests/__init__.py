"""Turns a kernel into a loop nest in normal form, which is the same however it was spelt.

`units` checks that units are independent. `domain` and `split` find the axes, `normal_form` tidies
the loops, and `nest` holds the results. Nothing here depends on a schedule.
"""
