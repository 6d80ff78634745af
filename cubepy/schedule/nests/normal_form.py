"""Brings a unit's code to the form that the scheduler's transforms work on.

Guards and checks that a whole cube passes are gone, short loops are unrolled, small branches have
become masks, and what a loop repeats or keeps in memory has moved to registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from cubepy.analysis.dependence import AXES, LOADED, Dependence, ends_early
from cubepy.analysis.ranges import comparison_of, decided_with
from cubepy.analysis.work import work
from cubepy.ir.folding import integer
from cubepy.ir.nodes import UNBOUNDED, Function, Op, Region
from cubepy.schedule.nests.checks import checks_after_writes, place_commit, test_each_unit_ahead
from cubepy.schedule.nests.domain import outer_guard
from cubepy.schedule.nests.segments import mark_segments, separate_terms
from cubepy.schedule.nests.totals import total_atomics
from cubepy.transforms.byte_dots import form_byte_dots
from cubepy.transforms.counted_loops import restart_extremes
from cubepy.transforms.invariants import hoist_invariants, hold_in_registers
from cubepy.transforms.local_arrays import replace_local_arrays
from cubepy.transforms.predication import convert_branches
from cubepy.transforms.refine import refine
from cubepy.transforms.unrolling import unroll_fully

_SHORT_LOOP, _LONGEST_UNROLLED = 15, 128  # trips
_MOST_UNROLLED, _MOST_FOR_REGISTERS = 700, 3000  # operations
_COMPACT_TRIPS, _COMPACT_SIZE = 16, 400
_LIGHT_BRANCH = 60  # work; a heavier arm is worth skipping where the data allow


def normalise(function: Function, compact: bool = False, byte_dots: bool = False) -> Function:
    """Takes a function from which a `Precondition` has removed the conditions that it decides.

    Each loop gets a {number}, by which a schedule names it. `compact` unrolls less, for a CPU: it
    has few registers, and its local arrays are quick. `byte_dots` is for a target with `dot4`.
    """
    function = test_each_unit_ahead(mark_segments(function))
    if loops := set(_short_loops(function.body, None, compact)):
        function = unroll_fully(function, loops)
    function = restart_extremes(replace_local_arrays(refine(function)))
    if branches := set(_convertible(function)):
        function = convert_branches(function, branches)
    if any(op.regions for op in function.body.ops):
        function = hoist_invariants(function, loads=True)
        # Moving a write later is safe only if a fault would then start the unit again.
        deferred = hold_in_registers(total_atomics(function), despite_checks=True)
        function = hold_in_registers(function) if checks_after_writes(deferred) else deferred
    function = form_byte_dots(function) if byte_dots else function
    function = place_commit(function if compact else separate_terms(function))
    numbers = itertools.count()
    for op in function.walk():
        if op.name == "loop":
            op.attrs = op.attrs | {"number": next(numbers)}
    return function


def continues(inner: Op, outer: Op) -> bool:
    """Whether a loop only carries on what the one around it carries, as in a sum over two axes."""
    (body,) = outer.regions
    passed = set(inner.args[1:]) == set(body.params[1:]) and len(inner.args) == len(body.params)
    pairs = zip(inner.args[1:], inner.results, strict=True)
    others = (op for op in body.ops if op is not inner)
    return (
        passed
        and inner in body.ops
        and all(body.yields[body.params.index(first)] is last for first, last in pairs)
        and not any(op.regions or op.name in ("store", "atomic") for op in others)
    )


def _short_loops(region: Region, outer: Op | None, compact: bool) -> Iterator[Op]:
    for op in region.ops:
        inside = [
            x
            for r in op.regions
            for x in _short_loops(r, op if op.name == "loop" else outer, compact)
        ]
        yield from inside
        trips = integer(op.args[0]) if op.name == "loop" and not ends_early(op) else None
        if trips is None or any(x.name == "loop" and x not in inside for x in op.regions[0].walk()):
            continue
        size = _unrolled_size(op)
        if any("buffer" in x.attrs and x.buffer.space == "local" for x in op.walk()):
            wanted = trips <= _LONGEST_UNROLLED and size <= _MOST_FOR_REGISTERS
        else:  # a longer loop is left for threads to share, unless the one around it will do
            nested = outer is not None and not continues(op, outer)
            wanted = trips <= (_LONGEST_UNROLLED if nested else _SHORT_LOOP + bool(outer))
            wanted = wanted and size <= _MOST_UNROLLED * (1 + bool(outer))
        if wanted and not (compact and (trips > _COMPACT_TRIPS or size > _COMPACT_SIZE)):
            yield op


def _unrolled_size(op: Op) -> int:
    inner = 1 + sum(_unrolled_size(x) for region in op.regions for x in region.ops)
    return inner * (integer(op.args[0]) or 1) if op.name == "loop" else inner


def _convertible(function: Function) -> Iterator[Op]:
    dependence, guard = Dependence(function), diagonal_guard(function)
    for op in function.walk():
        if op.name != "if" or op.attrs:
            continue
        loops = [x for x in op.walk() if x.name == "loop"]
        decided_by, cost = dependence.of_op(op), sum(map(work, op.regions))
        if guard and op is guard[0] and not any(map(dependence.of_op, loops)):
            yield from (op, *loops)
        elif not loops and (cost <= _LIGHT_BRANCH or decided_by & (AXES | LOADED) <= AXES):
            if dependence.variables(op.args[0]):
                yield op
    yield from _guards_of_even_loops(function.body, dependence)


def _guards_of_even_loops(region: Region, dependence: Dependence) -> Iterator[Op]:
    """Those such as `if wanted[row]`. Threads can only share a loop that all of them reach."""
    for op in region.ops:
        if op.name != "if" or op.attrs or not dependence.axes(op.args[0]):
            continue
        counts = [x.args[0] for x in op.walk() if x.name == "loop"]
        if counts and UNBOUNDED not in counts and not dependence.axes(*counts):
            yield op
            for arm in op.regions:
                yield from _guards_of_even_loops(arm, dependence)


def diagonal_guard(function: Function) -> tuple[Op, bool] | None:
    """A guard such as `j <= i` around all the work. Most cubes pass it whole, or fail it whole."""
    if (guard := outer_guard(function)) is None:
        return None
    parts = decided_with(guard[0].args[0], guard[1])
    leaves = [
        part for part in parts if not (part[0].op and part[0].op.name in ("and", "or", "not"))
    ]
    names = {found[0] if (found := comparison_of(*part)) else "" for part in leaves}
    if names <= {"lt", "le"} and not Dependence(function).of_op(guard[0]) & LOADED:
        return guard
    return None
