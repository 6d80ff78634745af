"""The lowering passes, in the order in which they run."""

from __future__ import annotations

import zlib
from collections.abc import Callable

from cubepy.ir.facts import Argument, TensorArgument, leaves
from cubepy.ir.nodes import Function
from cubepy.ir.printer import print_function
from cubepy.ir.reports import Reports
from cubepy.ir.target import Target
from cubepy.lowering.approximate import approximate
from cubepy.lowering.atomics import build_atomics
from cubepy.lowering.barriers import converge_barriers
from cubepy.lowering.faults import lower_checks
from cubepy.lowering.grid_barrier import lower_grid_barriers
from cubepy.lowering.packed_merges import pack_before_merges
from cubepy.lowering.plane_masks import mask_plane_operations
from cubepy.lowering.planes import widen_plane_operations
from cubepy.lowering.positions import lower_positions
from cubepy.lowering.prints import lower_prints
from cubepy.lowering.shared_planes import emulate_planes
from cubepy.lowering.storage import add_offsets, bind_atomics_apart, pack_storage
from cubepy.lowering.wide_planes import split_plane_operations
from cubepy.lowering.wide_types import Library, emulate_wide_types, refuse_f64_tensors
from cubepy.lowering.workarounds.arithmetic_fences import insert_arithmetic_fences
from cubepy.lowering.workarounds.local_stores import copy_local_indexes
from cubepy.lowering.workarounds.loop_limit import check_loop_limit
from cubepy.lowering.workarounds.nan_comparisons import guard_comparisons
from cubepy.lowering.workarounds.pure_branches import flatten_pure_branches
from cubepy.lowering.workarounds.short_loops import unroll_short_loops
from cubepy.lowering.workarounds.trial_launch import allow_trial_launch
from cubepy.transforms.byte_dots import fuse_dot_sums
from cubepy.transforms.dead_code import remove_dead_code
from cubepy.transforms.narrow import narrow_integers


def lower_for_target(
    function: Function,
    target: Target,
    arguments: tuple[Argument, ...],
    checked: bool,
    legalize: Callable[[Function], Function],
    library: Library,
) -> tuple[Function, Reports]:
    """Returns the IR for the back end, and the tables that decode its faults and prints.

    `legalize` rewrites the operations that the back end has no instruction for. The caller supplies
    it and `library`, since they inline routines from `stdlib`, which this folder may not import.
    """
    refuse_f64_tensors(function, target)
    if function.fast_math and target.has("approximations"):
        function = approximate(function)
    function = split_plane_operations(emulate_planes(function, target), target)
    function = check_loop_limit(function, target)
    number = _export_number(function) if target.has("export") else 0
    function, faults = lower_checks(function, target, checked and target.has("export"), number)
    function, prints = lower_prints(function, number)
    function = widen_plane_operations(lower_grid_barriers(converge_barriers(function)), target)
    tensors = [a for a in leaves(arguments) if isinstance(a, TensorArgument)]
    function = add_offsets(narrow_integers(function), tensors, target)
    function = build_atomics(fuse_dot_sums(function), target)
    if target.has("plane_masks"):
        function = mask_plane_operations(function)
    if not target.has("pointers"):
        function = pack_before_merges(function)
    function = legalize(lower_positions(function, target))
    if not target.has("pointers"):
        function = pack_storage(function, target)
    if target.has("tunes_loops"):
        function = unroll_short_loops(remove_dead_code(function), target)
    function = emulate_wide_types(remove_dead_code(function), target, library)
    if target.has("avoids_branches"):
        function = flatten_pure_branches(function)
    if not target.has("pointers") and not target.has("export"):
        function = bind_atomics_apart(function)
    if target.has("lockstep") or (target.has("export") and not target.has("pointers")):
        function = copy_local_indexes(function)
    if target.has("assumes_no_nan"):
        function = guard_comparisons(function)
    if target.has("skips_large_cubes"):
        function = allow_trial_launch(function)
    if not target.has("strict_floats"):
        function = insert_arithmetic_fences(
            function, target.has("fma"), target.has("obeys_controls")
        )
    return function, Reports(tuple(faults), tuple(prints), number)


def _export_number(function: Function) -> int:
    """The number by which an exported program's faults and prints name it.

    It depends on no file's path. Its top bit sets it apart from the numbers that a client assigns.
    """
    return zlib.crc32(print_function(function).encode(errors="replace")) | 1 << 31
