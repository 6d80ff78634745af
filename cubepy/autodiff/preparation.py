"""Brings a kernel into the form that reverse mode takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from cubepy.analysis.affine import Affine
from cubepy.autodiff.replay import is_repeatable
from cubepy.ir.nodes import Function, Op, Region, Value
from cubepy.ir.ops import OPS, Effect, synchronises_cube
from cubepy.ir.rewriter import Rewriter
from cubepy.ir.target import Target
from cubepy.lowering.barriers import converge_barriers
from cubepy.tiles.matmul.fusion import fuse_products
from cubepy.tiles.pipeline import lower_tiles
from cubepy.transforms.dead_code import remove_dead_code, simplify
from cubepy.transforms.local_arrays import replace_local_arrays
from cubepy.transforms.positions import guard_extent

# These move or multiply the bits of floats, and have no derivative.
_MATRIX_HARDWARE = frozenset(["mma", "deep_mma", "f64_mma", "warpgroups", "async_copy"])


def cooperates(function: Function) -> bool:
    """Whether whole cubes must run, even beyond the launch's extent."""
    has_barriers = any(map(synchronises_cube, function.body.ops))
    return function.grid.tiled or has_barriers or bool(function.buffers_in("shared"))


def prepared(function: Function, target: Target) -> tuple[Function, bool]:
    """The kernel for units, with a number on each `site` that cannot be repeated.

    The flag says that it stops the units beyond the launch's extent itself. That is so where they
    must still reach barriers, or help to clear shared memory.
    """
    function = simplify(function)
    is_guarded = cooperates(function)
    if is_guarded and function.grid.exact:
        function = guard_extent(function)
    if function.grid.tiled:
        plain = dataclasses.replace(target, features=target.features - _MATRIX_HARDWARE)
        function = lower_tiles(fuse_products(function), plain, [])
    # A barrier that all units reach can be run backwards. No unit may leave before the end.
    function = converge_barriers(function)
    for region in function.regions():
        region.ops = [op for op in region.ops if op.name != "exit"]
    function = remove_dead_code(_Observer(replace_local_arrays(function)).run())
    sites = (op for op in function.walk() if op.results and not is_repeatable(op))
    for number, op in enumerate(sites):
        op.attrs = op.attrs | {"site": number}
    return function, is_guarded


class _Observer(Rewriter):
    """The winner of an atomic maximum is found by its value, which must have the very same bits."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "atomic" and op.attrs["kind"] in ("min", "max") and op.result.type.is_float:
            index, mask, value = self.args(op)
            return self.b.copy(op, [index, mask, *self.b.emit("observed", [value], [value.type])])
        return self.copy(op)


def sums_as_atomics(function: Function) -> Function:
    """`t[i] = t[i] + v` becomes an atomic sum, whose adjoint leaves the shadow of `t` as it is."""
    return remove_dead_code(_Sums(function).run())


class _Sums(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.affine = Affine()
        self.terms: dict[Op, tuple[str, Value]] = {}
        for region in function.regions():
            self._survey(region)

    def _survey(self, region: Region) -> None:
        current: set[Op] = set()  # the loads whose item has not been written since
        for op in region.ops:
            if op.name == "load" and len(op.results) == 1 and not op.is_steady_load:
                current.add(op)
            if op.name == "store" and len(op.args) == 3 and op.args[2].type.is_float:
                self._match(op, current)
            for inner in op.walk() if current else ():
                if OPS[inner.name].effects & Effect.WRITES:
                    current = {load for load in current if self._are_apart(load, inner)}

    def _match(self, store: Op, current: set[Op]) -> None:
        total = _uncast(store.args[2]).op
        for side in {"add": (0, 1), "sub": (0,)}.get(total.name, ()) if total else ():
            assert total
            load = _uncast(total.args[side]).op
            if load in current and load and load.buffer is store.buffer:
                if load.args == store.args[:2] and load.result.type is store.args[2].type:
                    self.terms[store] = total.name, total.args[1 - side]
                    return

    def _are_apart(self, load: Op, write: Op) -> bool:
        if write.name not in ("store", "atomic"):
            return False
        if write.buffer is not load.buffer or write.moved[0].type is not load.result.type:
            return not write.buffer.may_overlap(load.buffer)
        first, second = self.affine.of(load.args[0]), self.affine.of(write.args[0])
        gap = first.constant - second.constant
        return first.terms == second.terms and not 0 <= gap < len(write.moved)

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.terms:
            return self.copy(op)
        b, (index, mask, value), (name, term) = self.b, self.args(op), self.terms[op]
        term = b.op("neg", self.get(term)) if name == "sub" else self.get(term)
        b.atomic("add", op.buffer, index, b.cast(term, value.type), mask=mask)
        return []


def _uncast(value: Value) -> Value:
    while (cast := value.made_by("cast")) and cast.args[0].type.is_float:
        value = cast.args[0]
    return value
