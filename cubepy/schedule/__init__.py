"""The optimiser for plain kernels: which thread runs each unit, and how its data reach it.

A schedule is a value, `ir.schedules.Schedule`. Start with `scheduler`, which uses the rest in turn:

    nests       the kernel as a loop nest in normal form
    costs       the predicted time of a schedule on a GPU
    search      the schedule with the least
    rewrites    the transforms that carry it out
    products    sums of 16-bit products, as tile kernels for the tensor cores
    cpu         the costs, search and transforms for the CPU
"""
