"""The table of operations: the one place that says what each means.

A signature lists operand types, then results. `T` is one type throughout, among `kinds`. `R` is a
result type that the builder is given, `index` is i32 or i64, and `*` repeats. In the comments,
{braces} list an operation's attributes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubepy.ir import evaluators as ev
from cubepy.ir.nodes import Op
from cubepy.ir.types import TYPES, DType


class Effect(enum.IntFlag):
    NONE = 0
    READS = 1  # it may be dropped if unused, but not moved
    WRITES = 2
    CONVERGENT = 4  # it matters which units execute it together
    REPORTS = 8  # a fault, output or a stop in the debugger


@dataclass
class OpInfo:
    signature: str
    kinds: str = "biuf"
    # On NumPy arrays or scalars, with the result's `DType` first if the signature has an `R`.
    evaluate: Callable[..., Any] | None = None
    effects: Effect = Effect.NONE
    commutative: bool = False
    exact: bool = True  # every target gives the evaluator's bits, so it can be folded

    def __post_init__(self) -> None:
        self.operands, self.results = (side.split() for side in self.signature.split("->"))
        self.fixed_result: DType | None = TYPES.get(self.results[0]) if self.results else None
        # Whether the builder must be given the result's type, as for `cast`.
        self.is_told_result = self.results == ["R"]
        self.pure = not self.effects


_UNARY, _BINARY, _COMPARE = "T -> T", "T T -> T", "T T -> bool"
_MEMORY = Effect.READS | Effect.WRITES

_MATHS: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": ev.erf,
    "erfc": ev.erfc,
    "gamma": ev.gamma,
    "lgamma": ev.lgamma,
}
_BINARY_MATHS: dict[str, Callable[..., Any]] = {
    "pow": np.power,
    "atan2": np.arctan2,
    "hypot": np.hypot,
}

OPS: dict[str, OpInfo] = {
    # Integers wrap, and floats follow IEEE 754.
    "add": OpInfo(_BINARY, "iuf", np.add, commutative=True),
    "sub": OpInfo(_BINARY, "iuf", np.subtract),
    "mul": OpInfo(_BINARY, "iuf", np.multiply, commutative=True),
    "div": OpInfo(_BINARY, "f", np.divide),
    "neg": OpInfo(_UNARY, "iuf", np.negative),
    "abs": OpInfo(_UNARY, "if", np.abs),
    "fma": OpInfo("T T T -> T", "f", ev.fma, exact=False),
    # These floor, and an integer divided by zero gives 0.
    "floordiv": OpInfo(_BINARY, "iuf", np.floor_divide),
    "mod": OpInfo(_BINARY, "iuf", np.remainder),
    "fmod": OpInfo(_BINARY, "f", np.fmod),
    "ipow": OpInfo(_BINARY, "iu", ev.ipow),
    # `min` and `max` propagate NaN, `fmin` and `fmax` drop it. Of two zeros they give either.
    "min": OpInfo(_BINARY, "iuf", np.minimum, commutative=True),
    "max": OpInfo(_BINARY, "iuf", np.maximum, commutative=True),
    "fmin": OpInfo(_BINARY, "f", np.fmin, commutative=True),
    "fmax": OpInfo(_BINARY, "f", np.fmax, commutative=True),
    "copysign": OpInfo(_BINARY, "f", np.copysign),
    "sqrt": OpInfo(_UNARY, "f", np.sqrt),
    "floor": OpInfo(_UNARY, "f", np.floor),
    "ceil": OpInfo(_UNARY, "f", np.ceil),
    "trunc": OpInfo(_UNARY, "f", np.trunc),
    "rint": OpInfo(_UNARY, "f", np.rint),
    **{name: OpInfo(_UNARY, "f", ev.in_f64(f), exact=False) for name, f in _MATHS.items()},
    **{name: OpInfo(_BINARY, "f", ev.in_f64(f), exact=False) for name, f in _BINARY_MATHS.items()},
    # What the hardware has for f32, good to a few ulp or, for the angles, to about 2^-21.
    **{
        f"approx_{name}": OpInfo(_UNARY, "f", (_MATHS | {"sqrt": np.sqrt})[name], exact=False)
        for name in ("exp2", "log2", "sin", "cos", "sqrt", "rsqrt")
    },
    "approx_div": OpInfo(_BINARY, "f", np.divide, exact=False),
    # Bits. A shift takes its count modulo the width; the frontend adds Python's rule.
    "and": OpInfo(_BINARY, "biu", np.bitwise_and, commutative=True),
    "or": OpInfo(_BINARY, "biu", np.bitwise_or, commutative=True),
    "xor": OpInfo(_BINARY, "biu", np.bitwise_xor, commutative=True),
    "not": OpInfo(_UNARY, "biu", np.invert),
    "shl": OpInfo(_BINARY, "iu", ev.shl),
    "shr": OpInfo(_BINARY, "iu", ev.shr),
    "count_ones": OpInfo(_UNARY, "iu", ev.count_ones),
    "leading_zeros": OpInfo(_UNARY, "iu", ev.leading_zeros),
    "trailing_zeros": OpInfo(_UNARY, "iu", ev.trailing_zeros),
    "reverse_bits": OpInfo(_UNARY, "iu", ev.reverse_bits),
    "mul_hi": OpInfo(_BINARY, "iu", ev.mul_hi, commutative=True),
    "saturating_add": OpInfo(_BINARY, "iu", ev.saturating_add, commutative=True),
    "saturating_sub": OpInfo(_BINARY, "iu", ev.saturating_sub),
    # {types: i8 or u8, for each word}: the dot product of the words' bytes, plus the third operand.
    "dot4": OpInfo("u32 u32 i32 -> i32", "i"),
    "eq": OpInfo(_COMPARE, "iuf", np.equal, commutative=True),
    "ne": OpInfo(_COMPARE, "iuf", np.not_equal, commutative=True),
    "lt": OpInfo(_COMPARE, "iuf", np.less),
    "le": OpInfo(_COMPARE, "iuf", np.less_equal),
    "select": OpInfo("bool T T -> T", "biuf", np.where),
    # From float to integer, `cast` saturates; `truncate` gives anything when out of range.
    "cast": OpInfo("T -> R", "biuf", ev.cast),
    "truncate": OpInfo("T -> R", "f", ev.cast),
    # As `cast`, to an 8-bit float. It gives anything for a number that rounds to no finite one.
    "cast_finite": OpInfo("f32 -> R", "f", exact=False),
    # Both as f16, the first in the low bits.
    "pack_halves": OpInfo("f32 f32 -> u32", "f", exact=False),
    "bitcast": OpInfo("T -> R", "iuf", ev.bitcast),
    # The identity, but drivers cannot optimise across it.
    "opaque": OpInfo(_UNARY, "iuf", lambda x: x, exact=False),
    # {join: or or xor}: the first operand's bits, joined with a 0 that drivers cannot fold.
    "opaque_bits": OpInfo("T any -> T", "iuf", exact=False),
    # {slot}: a number from the host. With {word: 0 or 1}, the low or high u32 of a 64-bit one.
    "param": OpInfo("-> R"),
    # {kind: absolute, unit, cube or count; axis: 0, 1, 2, or None for the linear form}
    "position": OpInfo("-> i64"),
    # {kind: unit, cube or count, with an axis; or lane, plane or plane_dim}: the hardware's own.
    "register": OpInfo("-> i32"),
    # {buffer}: consecutive items from the index on, where the mask is true; else a load gives
    # anything. With {aligned: True} the address is a multiple of the size of all the items.
    "load": OpInfo("index bool -> R*", effects=Effect.READS),
    "store": OpInfo("index bool T* ->", effects=Effect.WRITES),
    # {buffer; kind: add, min, max, fmin, fmax, and, or, xor, swap, load or cas}: gives the old
    # value. `load` has no operand after the mask, and `cas` has the expected value, then the new
    # one. `wide_add` adds a float that is wider than the item, and rounds once.
    "atomic": OpInfo("index bool T* -> R", "iuf", effects=_MEMORY),
    # {buffer, source; type; count}: starts to copy 4, 8 or 16 aligned bytes, from the second index
    # of the global `source` to the first of the shared `buffer`. A fourth operand says how many of
    # the items to read; the rest are zeros. `commit_copies` closes the unit's group of copies;
    # `wait_copies` {pending} waits until at most so many groups are unfinished.
    "copy_async": OpInfo("index bool index i32* ->", effects=_MEMORY),
    "commit_copies": OpInfo("->", effects=_MEMORY),
    "wait_copies": OpInfo("->", effects=_MEMORY),
    # {scope: plane, cube, storage (the cube, after a fence), cluster or grid; shared_only}
    "barrier": OpInfo("->", effects=_MEMORY | Effect.CONVERGENT),
    # The whole device sees the unit's earlier accesses before its later ones.
    "fence": OpInfo("->", effects=_MEMORY | Effect.CONVERGENT),
    # Over the units of the plane that execute it. {kind: add, mul, min, max, and or or}
    "plane_reduce": OpInfo(_UNARY, effects=Effect.CONVERGENT),
    # {kind: add or mul; inclusive}
    "plane_scan": OpInfo(_UNARY, "iuf", effects=Effect.CONVERGENT),
    # The value in the given lane, which is within the plane.
    "plane_shuffle": OpInfo("T i32 -> T", effects=Effect.CONVERGENT),
    # A bit for each lane that executes it with a true operand. R is u64, or u32 for the low lanes;
    # with {word: 1}, for the 32 after them.
    "plane_ballot": OpInfo("bool -> R", effects=Effect.CONVERGENT),
    # Plane operations among the lanes in the first operand's mask, where lanes can diverge.
    "masked_ballot": OpInfo("u32 bool -> u32", effects=Effect.CONVERGENT),
    "masked_shuffle": OpInfo("u32 u32 i32 -> u32", effects=Effect.CONVERGENT),
    "masked_barrier": OpInfo("u32 ->", effects=_MEMORY | Effect.CONVERGENT),
    # Matrix instructions, for whole planes: see `ir.mma`. `pack` puts its first item lowest.
    "pack": OpInfo("T* -> u32"),
    # {instruction}: the words of the two factors, then the sums so far.
    "mma": OpInfo("any* -> R*", effects=Effect.CONVERGENT),
    # {buffer, type, transposed}: one, two or four 8 x 8 matrices of 16-bit items, each a word in
    # every lane, in row-major order. Lane 8m + r gives the aligned index of row r of matrix m.
    # With {buffer, instruction, role, stride, transposed}: one of `ir.cooperative`'s factors, in
    # words. Every lane gives the aligned index of its first item.
    "load_matrices": OpInfo("index -> u32*", effects=Effect.READS | Effect.CONVERGENT),
    # Hopper's, as `ir.warpgroups` describes them. Shared buffers are indexed in bytes.
    # {buffer, product}: starts a product, from the places of the two factors, the words of a left
    # one in registers, and the sums so far, if any. Only another product can take its results,
    # until they have passed through `wait_wgmma` {pending}.
    "wgmma": OpInfo("i32 i32 any* -> R*", effects=_MEMORY | Effect.CONVERGENT),
    "wait_wgmma": OpInfo("any* -> R*", effects=_MEMORY | Effect.CONVERGENT),
    # {buffer, source, barriers; map}: starts to copy the box at these coordinates to the first
    # index. The barrier at the second counts its bytes.
    "tma_load": OpInfo("i32 i32 i32* ->", effects=_MEMORY),
    # {buffer, source; map}: the reverse, where the mask is true, of stores that each unit has
    # followed with `fence_async_proxy`. `wait_tma_stores` {pending, written} waits until the
    # unit's have been read, or written too.
    "tma_store": OpInfo("i32 bool i32* ->", effects=_MEMORY),
    "fence_async_proxy": OpInfo("->", effects=_MEMORY),
    "wait_tma_stores": OpInfo("->", effects=_MEMORY),
    "prefetch_tensor_map": OpInfo("->", effects=_MEMORY),
    # {buffer}: a phase of a barrier ends once it has had its {arrivals}, and the {bytes} that they
    # announce. A wait is for the end of the phase of that parity.
    "mbarrier_init": OpInfo("i32 ->", effects=_MEMORY),
    "mbarrier_arrive": OpInfo("i32 bool ->", effects=_MEMORY),
    "mbarrier_wait": OpInfo("i32 i32 ->", effects=_MEMORY),
    # {buffer}: one arrival, once the unit's `copy_async`s with {to_stage} so far have finished.
    "arrive_after_copies": OpInfo("i32 ->", effects=_MEMORY),
    # {units}: a barrier for that many units, from the cube's first.
    "partial_barrier": OpInfo("->", effects=_MEMORY | Effect.CONVERGENT),
    # Two warpgroups alternate: each waits at its own named barrier, and arrives at the other's.
    "await_turn": OpInfo("i32 ->", effects=_MEMORY | Effect.CONVERGENT),
    "pass_turn": OpInfo("i32 ->", effects=_MEMORY | Effect.CONVERGENT),
    # {count, more}: raises or lowers the registers of each unit in the warpgroup to `count`.
    "set_registers": OpInfo("->", effects=_MEMORY | Effect.CONVERGENT),
    # True in one lane of a whole plane, and always the same one.
    "elect": OpInfo("-> bool", effects=Effect.CONVERGENT),
    # The identity, but it tells the driver that all the lanes have the same value.
    "same_in_plane": OpInfo("i32 -> i32", "i", lambda x: x, Effect.CONVERGENT, exact=False),
    # CUDA's own. {code}: `$0`... are the results, then the operands. {buffer}: an item's address.
    "inline_ptx": OpInfo("any* -> R*", effects=_MEMORY | Effect.CONVERGENT),
    "address": OpInfo("index -> u64"),
    # Tile kernels, as `ir.tiles` describes them. {axis, size}: each element's coordinate.
    "tile_iota": OpInfo("-> i64"),
    # {moves}: the same elements, with these bits of their coordinates renamed.
    "tile_relabel": OpInfo(_UNARY),
    # {shape}: the elements at these row-major places.
    "tile_take": OpInfo("T i64* -> T*", effects=Effect.READS),
    # {buffer, shape}: the padding or value; the view's first item; then along each axis the
    # index of the tile, and the view's length and stride. A {view} tells the host the same.
    "tile_load": OpInfo("T i64* -> T", effects=Effect.READS),
    "tile_store": OpInfo("T i64* ->", effects=Effect.WRITES),
    # {shape, axes, ordered; combine: a function of two of each}: the tiles, then their identities.
    "tile_reduce": OpInfo("any* -> R*", effects=Effect.READS),
    "tile_scan": OpInfo("any* -> R*", effects=Effect.READS),
    # {left, right: shapes; tf32}: the third operand plus the matrix product of the first two.
    "tile_mma": OpInfo("any any any -> R"),
    # {fault}: if the condition is false the unit has no further effect, and the host gets the
    # fault with the two numbers. Three kinds have no fault, and never reach a back end: {assumed}
    # is a fact that a transform relies on, {redo} sends the unit back to the code as written, and
    # {hint} only asks for a condition to be tested ahead. See `schedule/nests/checks.py`.
    "check": OpInfo("bool index index ->", effects=Effect.REPORTS),
    # {parts}: where the mask is true; each part is text, or a `Field` for the next operand.
    "print": OpInfo("bool any* ->", effects=Effect.REPORTS),
    # For the debugger alone: a `return` from the kernel, and {variables} a `breakpoint()`.
    "exit": OpInfo("->", effects=Effect.REPORTS),
    "breakpoint": OpInfo("any* ->", effects=Effect.REPORTS),
    # {of: add, sub, mul, neg or abs}: the debugger warns if that wraps for these operands.
    "warn_of_overflow": OpInfo("T* ->", "iu", effects=Effect.REPORTS),
    # For `autodiff` alone, which removes them before any other pass.
    # The identity, with no derivative; and the same at the entry of a helper that has a rule.
    "stop_gradient": OpInfo(_UNARY, "iuf", exact=False),
    "rule_input": OpInfo(_UNARY, "iuf", exact=False),
    # {rule, inputs, own}: gives its first operands, a helper's results. Then come the helper's
    # `inputs`, and what the rule captures. The rule takes cotangents in the place of the results.
    # With {tag, values} it is a decomposition's, and takes the results too, after the cotangents.
    "custom_rule": OpInfo("any* -> R*", effects=Effect.READS),
    # {tag, kind}: a derivative by the values of that decomposition; see `autodiff/limits.py`.
    "tie_slope": OpInfo(_UNARY, "f", exact=False),
    # {reason}: the first operand. If that is used, the unit faults unless the second is 0.
    "refusable": OpInfo(_BINARY, "f", exact=False),
    # {of, inputs}: the Jacobian, by rows, of a function of the operands by its first `inputs`.
    "derivative": OpInfo("any* -> R*", effects=Effect.READS),
    # A product that is 0 if its first operand is, or with {either} if one is.
    "chain": OpInfo(_BINARY, "iuf", exact=False),
    # The second operand, which is the first as a log has saved it.
    "logged": OpInfo(_BINARY, exact=False),
    # {site}: the identity, whose value must be saved; and a value that has not been.
    "observed": OpInfo(_UNARY, effects=Effect.READS),
    "unlogged": OpInfo("-> R*", effects=Effect.READS),
    # See `nodes`. They have the effects of what they hold.
    "if": OpInfo("bool -> R*"),
    "loop": OpInfo("index any* -> R*"),
}


def is_pure(op: Op) -> bool:
    """Whether it only computes, so that it can run anywhere that its operands are known."""
    return not op.regions and OPS[op.name].pure


def effects(op: Op) -> Effect:
    found = OPS[op.name].effects
    for name in {inner.name for inner in op.walk()} if op.regions else ():
        if not (info := OPS[name]).pure:
            found |= info.effects
    return found


def synchronises_cube(op: Op) -> bool:
    """Whether it is, or holds, a barrier for the whole cube."""
    return any(inner.name == "barrier" and inner.attrs["scope"] != "plane" for inner in op.walk())


def needs_planes(op: Op) -> bool:
    in_plane = op.name == "register" and "axis" not in op.attrs
    return in_plane or op.name.startswith("plane_") or op.attrs.get("scope") == "plane"
