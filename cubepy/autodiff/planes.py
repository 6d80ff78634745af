"""The adjoints of plane operations. Each runs in the same lanes as the operation did."""

from __future__ import annotations

from collections.abc import Callable

from cubepy.autodiff.rules import working_type
from cubepy.ir.builder import Builder
from cubepy.ir.folding import integer
from cubepy.ir.nodes import TRUE, Op, Value, const
from cubepy.ir.types import i32, u64


def plane_adjoint(b: Builder, op: Op, args: list[Value], cotangent: Value) -> Value:
    """The cotangent of the lane's own operand."""
    dtype, kind = working_type(op.result.type), op.attrs.get("kind")
    x, zero, own = b.cast(args[0], dtype), const(dtype, 0), b.op("register", kind="lane")

    def across(name: str, value: Value, **attrs: object) -> Value:
        return b.emit(name, [value], [value.type], **attrs)[0]

    def add_up(value: Value) -> Value:
        return across("plane_reduce", value, kind="add")

    def for_each_lane(share: Callable[[Value], Value]) -> Value:
        """`share(lane)` is what this lane's result owes to that lane's operand."""

        def step(lane: Value, found: list[Value]) -> list[Value]:
            return [TRUE, b.op("select", b.op("eq", lane, own), add_up(share(lane)), found[0])]

        return b.loop(b.op("register", kind="plane_dim"), [zero], step)[0]

    if op.name == "plane_shuffle":
        source = args[1]
        if integer(source) is not None:
            return b.op("select", b.op("eq", source, own), add_up(cotangent), zero)
        return _shuffled_back(
            b,
            source,
            cotangent,
            lambda: for_each_lane(lambda n: b.op("select", b.op("eq", source, n), cotangent, zero)),
        )
    if kind in ("min", "max"):
        extreme = across("plane_reduce", x, kind=kind)
        wins = b.op("or", b.op("eq", x, extreme), b.op("ne", x, x))
        share = b.op("div", add_up(cotangent), add_up(b.cast(wins, dtype)))
        return b.op("select", wins, share, zero)
    if op.name == "plane_reduce" and kind == "add":
        return add_up(cotangent)

    def share_of(lane: Value) -> Value:
        share = cotangent
        if kind == "mul":  # the product of the other lanes, with no division by this one
            others = b.op("select", b.op("eq", lane, own), const(dtype, 1), x)
            share = b.op("chain", share, across(op.name, others, **op.attrs))
        if op.name == "plane_scan":
            counts = b.op("le" if op.attrs["inclusive"] else "lt", lane, own)
            share = b.op("select", counts, share, zero)
        return share

    return for_each_lane(share_of)


def _shuffled_back(
    b: Builder, source: Value, cotangent: Value, in_general: Callable[[], Value]
) -> Value:
    """Where the lanes exchange values in pairs, as in a butterfly, the adjoint does the same."""
    (partner_reads,) = b.emit("plane_shuffle", [source, source], [i32])
    (present,) = b.emit("plane_ballot", [TRUE], [u64])
    is_present = b.op("ne", b.op("and", b.op("shr", present, b.cast(source, u64)), 1), 0)
    paired = b.op("and", is_present, b.op("eq", partner_reads, b.op("register", kind="lane")))
    (all_paired,) = b.emit("plane_reduce", [paired], [paired.type], kind="and")
    return b.if_(
        all_paired,
        lambda: b.emit("plane_shuffle", [cotangent, source], [cotangent.type]),
        lambda: [in_general()],
    )[0]
