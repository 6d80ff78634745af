"""The optimiser for plain kernels: which thread runs each unit, and how its data reach it.

A schedule is a value, `ir.schedules.Schedule`. Start with `scheduler`, which uses the rest in turn:

    nests       the kernel as a loop nest in normal form
    costs       the predicted time of a schedule on a GPU
    search      the schedule with the least
    rewrites    the transforms that carry it out
    products    sums of 16-bit products, as tile kernels for the tensor cores
    cpu         the costs, search and transforms for the CPU

These words have one meaning throughout the folder:

    unit        one run of the user's function; a thread may run several, or several threads one
    as written  with no schedule: the user's own code, checks included
    lanes       the threads that share one unit's loops; on the CPU, also the SIMD lanes
    round       one block of units, of those that a cube runs one after another
    trip        one iteration of a loop
    variable    an axis or a loop's trips, as its bit in `analysis.dependence`; `axes` is a bit set
    version     the code for the `interior` cubes, or the `masked` code that also suits the edges
    panel       an array that holds a loop's operands for many trips: shared, or on the CPU local
    ticket      the old value of an atomic counter, as in `out[atomic_add(count, 0, 1)] = v`
    {name}      an attribute of an IR operation
"""
