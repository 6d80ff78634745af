"""Reasons about run-time sizes, offsets and strides, so that loops over views are the plain ones.

Three things would otherwise make such a loop slower than one that is written out:

- Whether two sizes are equal, or one is 1 and broadcasts. `decided` asks the launch.
- A row's length is 0 if its index is out of bounds. `unguarded` gives the length and the mask.
- A slice is clamped to its axis. `usual` drops the clamps of a window that is known to be inside.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from cubepy.frontend.core import numbers
from cubepy.frontend.core.array_state import Slice
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import Integer, Scalar
from cubepy.ir.folding import integer as constant
from cubepy.ir.nodes import FALSE, TRUE, Value, const
from cubepy.ir.types import BOOL, i64
from cubepy.ir.updates import Quantity

_ARITHMETIC = frozenset(
    ["add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "shr", "select"]
    + ["and", "or", "not", "eq", "ne", "lt", "le"]
)
_LAUNCH_NUMBERS = ("shape", "length", "stride", "scalar", "gap", "extent")
_LARGEST_QUANTITY = 400  # operations, which each launch evaluates
_DEEPEST = 24  # operations that are looked through
_MOST_TERMS = 32


def op(ctx: Context, name: str, *operands: Integer | Value) -> Value:
    args = (x if isinstance(x, Value) else numbers.index_value(ctx, x) for x in operands)
    return ctx.b.op(name, *args)


def as_integer(value: Value) -> Integer:
    return Scalar(value, True) if (known := constant(value)) is None else known


def compute(ctx: Context, name: str, *operands: Integer | Value) -> Integer:
    return as_integer(op(ctx, name, *operands))


def any_of(ctx: Context, conditions: Iterable[Value]) -> Value:
    found: Value = FALSE
    for condition in conditions:
        found = ctx.b.op("or", found, condition)
    return found


def _inputs(value: Value) -> list[Value]:
    made = value.op
    is_index = made and made.name in _ARITHMETIC and made.args[-1].type in (i64, BOOL)
    return made.args if made and is_index else []


def _parts(values: Iterable[Integer]) -> Iterator[Value]:
    """These integers, and those that they are computed from."""
    level = {x.value: None for x in values if isinstance(x, Scalar)}
    seen = set(level)
    for _ in range(_DEEPEST):
        yield from level
        level = {x: None for value in level for x in _inputs(value) if x.id and x not in seen}
        seen.update(level)


def substituted(
    ctx: Context, value: Value, instead: Callable[[Value], Value | None], ask: bool = False
) -> Value:
    """Computes it again with some parts replaced. With `ask`, the launch decides changed tests."""

    @functools.cache
    def visit(value: Value, depth: int) -> Value:
        if not value.id or depth > _DEEPEST:
            return value
        if found := instead(value):
            return visit(found, depth + 1)
        args = [visit(x, depth + 1) for x in _inputs(value)]
        if args == _inputs(value) or value.op is None:
            return value
        made = ctx.b.op(value.op.name, *args)
        return decided(ctx, made) if ask and made.type is BOOL else made

    return visit(value, 0)


# Questions for the launch


def _quantity(value: Value, budget: Iterator[int]) -> Quantity | None:
    """The value as a formula for the host, with a bool as 0 or 1. None if units may differ."""
    if (known := constant(value)) is not None:
        return int(known)
    if (made := value.op) is None or next(budget) > _LARGEST_QUANTITY:
        return None
    if made.name == "cast" and value.type is i64 and made.args[0].type.bits < 64:
        return _quantity(made.args[0], budget) if made.args[0].made_by("param") else None
    if made.name == "param":
        slot = made.attrs["slot"]
        return slot.number if slot.kind in _LAUNCH_NUMBERS and slot.type.is_integer else None
    args = []
    for arg in _inputs(value):
        args.append(_quantity(arg, budget))
        if args[-1] is None:
            return None
    return _formula(made.name, value, *args) if args else None


def _formula(name: str, value: Value, a: Quantity, *rest: Quantity) -> Quantity | None:
    def minus(x: Quantity, y: Quantity) -> Quantity:
        return ("add", x, ("mul", -1, y))

    match name, rest:
        case "add" | "mul" | "min" | "max" | "abs", _:
            return (name, a, *rest)
        case "floordiv" | "mod", (b,):  # the host divides by 1 where the device gives 0
            return ("mul", (name, a, b), ("min", ("abs", b), 1))
        case "sub", (b,):
            return minus(a, b)
        case "neg", _:
            return minus(0, a)
        case "shr", (b,):
            return ("floordiv", a, ("pow2", b))
        case "and", (int(b),) if value.type is i64 and b > 0 and not b & (b + 1):
            return ("mod", a, b + 1)
        case "and" | "or", (b,) if value.type is BOOL:
            return ("min" if name == "and" else "max", a, b)
        case "not", _ if value.type is BOOL:
            return minus(1, a)
        case "le" | "lt", (b,):
            return ("abs", ("le", a if name == "le" else ("add", a, 1), b))
        case "eq", (b,):
            return ("abs", ("le", ("abs", minus(a, b)), 0))
        case "ne", (b,):
            return ("min", ("abs", minus(a, b)), 1)
        case "select", (b, c):
            return ("add", ("mul", a, b), ("mul", minus(1, a), c))
    return None


def is_uniform(ctx: Context, size: Integer) -> bool:
    """Whether it follows from the launch's sizes and integer arguments alone."""
    return _quantity(numbers.index_value(ctx, size), itertools.count()) is not None


def decided(ctx: Context, condition: Value) -> Value:
    """TRUE or FALSE if the launch settles the condition. Another answer compiles again."""
    if not (condition := ctx.b.known(condition)).id:
        return condition
    if (formula := _quantity(condition, itertools.count())) is not None:
        is_comparison = formula[0] == "abs" and formula[1][0] == "le"
        answer = ctx.arrays.ask(formula[1] if is_comparison else ("le", 1, formula))
        return condition if answer is None else TRUE if answer else FALSE
    if (made := condition.op) and made.name in ("and", "or"):
        first = decided(ctx, made.args[0])
        if first is (FALSE if made.name == "and" else TRUE):
            return first
        return ctx.b.op(made.name, first, decided(ctx, made.args[1]))
    return condition


def holds(ctx: Context, name: str, a: Integer, b: Integer) -> Value:
    return decided(ctx, op(ctx, name, a, b))


def are_equal(ctx: Context, a: Integer, b: Integer) -> Value:
    """As `holds`, but also TRUE for the lengths of `x[i:j]` and `y[i:j]`, if those of both are."""

    @functools.cache
    def alike(x: Value, y: Value, depth: int) -> bool:
        if x is y or x.type is not y.type or depth > _DEEPEST:
            return x is y
        if x.type is i64 and all(is_uniform(ctx, as_integer(v)) for v in (x, y)):
            return decided(ctx, ctx.b.op("eq", x, y)) is TRUE
        if not (x.op and y.op and x.op.name == y.op.name and _inputs(x)):
            return False
        orders = [y.op.args, y.op.args[::-1]][: 1 + (x.op.name in ("add", "mul", "min", "max"))]
        return any(
            all(alike(*pair, depth + 1) for pair in zip(x.op.args, args, strict=True))
            for args in orders
        )

    first, second = numbers.index_value(ctx, a), numbers.index_value(ctx, b)
    return TRUE if alike(first, second, 0) else holds(ctx, "eq", a, b)


# Polynomials


Terms = dict[tuple[Value, ...], int]  # each product of values, with its coefficient


def terms_of(ctx: Context, size: Integer) -> Terms:
    @functools.cache
    def visit(value: Value, depth: int) -> Terms:
        if (known := constant(value)) is not None:
            return {(): known} if known else {}
        name = value.op.name if value.op and depth < _DEEPEST else ""
        if name not in ("add", "sub", "mul", "neg"):
            return {(value,): 1}
        *first, last = (visit(x, depth + 1) for x in _inputs(value))
        total = Counter[tuple[Value, ...]]()
        if name == "mul":
            for (x, m), (y, n) in itertools.product(first[0].items(), last.items()):
                total[tuple(sorted(x + y, key=lambda factor: factor.id))] += m * n
        else:
            total.update(*first)
            (total.update if name == "add" else total.subtract)(last)
        found = {factors: n for factors, n in total.items() if n}
        return found if len(found) <= _MOST_TERMS else {(value,): 1}

    return visit(numbers.index_value(ctx, size), 0)


def from_terms(ctx: Context, terms: Terms) -> Integer:
    total: Value = const(i64, 0)
    for factors in sorted(terms, key=lambda factors: [-factor.id for factor in factors]):
        product = op(ctx, "mul", numbers.product(ctx, [*map(as_integer, factors)]), terms[factors])
        total = ctx.b.op("add", total, product)
    return as_integer(total)


def simplified(ctx: Context, size: Integer) -> Integer:
    """With like terms collected, so that `(i + 3) * n - i * n` no longer depends on `i`."""
    return from_terms(ctx, terms_of(ctx, size))


def difference(ctx: Context, a: Integer, b: Integer) -> Integer:
    return simplified(ctx, compute(ctx, "sub", a, b))


# Rows and windows


def unguarded(ctx: Context, sizes: Iterable[Integer]) -> tuple[list[Integer], Value]:
    """The integers as they are if the indexes that chose a view are in bounds, and that mask."""
    masks: list[Value] = []

    def in_bounds(value: Value) -> Value | None:
        if (found := ctx.b.recalled(("in bounds", value))) and value.op:
            masks.append(value.op.args[0])
        return found

    def plain(size: Integer) -> Integer:
        if isinstance(size, int):
            return size
        value = substituted(ctx, size.value, in_bounds)
        if value is not size.value:  # the slices that it is made of are still slices
            _carry_over(ctx, size, lambda x: substituted(ctx, x, in_bounds))
        return as_integer(value)

    return [plain(size) for size in sizes], ctx.b.all(list(dict.fromkeys(masks)))


def _carry_over(ctx: Context, size: Integer, change: Callable[[Value], Value]) -> None:
    def changed(cut: Slice) -> Slice:
        parts = [as_integer(change(x.value)) if isinstance(x, Scalar) else x for x in cut]
        return Slice._make(parts)

    state = ctx.arrays
    for part in _parts([size]):
        if part in state.lengths:
            state.lengths.setdefault(change(part), changed(state.lengths[part]))
        if part in state.starts:
            state.starts.setdefault(change(part), [*map(changed, state.starts[part])])


def _window_length(ctx: Context, cut: Slice) -> Integer | None:
    """The length of a slice such as `i:i + 3`, which is the same in all units unless clamped."""
    if cut.start is None or cut.stop is None:
        return None
    if any(isinstance(bound, int) and bound < 0 for bound in (cut.start, cut.stop)):
        return None
    length = difference(ctx, cut.stop, cut.start)
    return length if is_uniform(ctx, length) else None


def _holds_in_all_units(ctx: Context, a: Integer, b: Integer) -> bool:
    """Whether the launch shows that `a <= b`, where the two may be linear in the position."""
    least: Integer = 0
    for factors, n in terms_of(ctx, compute(ctx, "sub", b, a)).items():
        moving = [x.op for x in factors if x.op and x.op.name == "position"]
        term = from_terms(ctx, {tuple(x for x in factors if x.op not in moving): n})
        if moving:
            kind, axis = moving[0].attrs["kind"], moving[0].attrs["axis"]
            if len(moving) > 1 or kind != "absolute" or axis is None or ctx.grid.tiled:
                return False
            last = op(ctx, "sub", ctx.b.launch_param(ctx.grid, "extent", axis), 1)
            term = compute(ctx, "mul", op(ctx, "min", term, 0), last)
        least = compute(ctx, "add", least, term)
    return holds(ctx, "le", 0, least) is TRUE


def _is_inside(ctx: Context, cut: Slice) -> Value:
    """Whether it is a window that its axis does not clamp."""
    if (length := _window_length(ctx, cut)) is None:
        return FALSE
    assert cut.start is not None and cut.stop is not None
    (size,), _ = unguarded(ctx, [cut.axis_size])
    pairs = [(0, length), (0, cut.start), (cut.stop, usual(ctx, size)), (cut.start, cut.stop)]
    if all(_holds_in_all_units(ctx, *pair) for pair in pairs):
        return TRUE
    return decided(ctx, ctx.b.all([op(ctx, "le", *pair) for pair in pairs]))


def windows_in(ctx: Context, sizes: Iterable[Integer]) -> tuple[Slice, ...]:
    """The windows whose clamps these sizes depend on."""
    lengths = ctx.arrays.lengths
    cuts = (lengths[part] for part in _parts(sizes) if part in lengths) if lengths else ()
    return tuple(cut for cut in cuts if _is_inside(ctx, cut).id)


def all_inside(ctx: Context, windows: Iterable[Slice]) -> Value:
    return ctx.b.all([_is_inside(ctx, cut) for cut in windows])


def usual_value(ctx: Context, value: Value, assumed: Iterable[Slice] = ()) -> Value:
    state, taken = ctx.arrays, set(map(id, assumed))

    def is_inside(cut: Slice) -> bool:
        return id(cut) in taken or _is_inside(ctx, cut) is TRUE

    def unclamped(part: Value) -> Value | None:
        found = None
        if (cut := state.lengths.get(part)) and is_inside(cut):
            found = _window_length(ctx, cut)
        elif cut := next(filter(is_inside, state.starts.get(part, ())), None):
            found = cut.start
        return None if found is None else numbers.index_value(ctx, found)

    return substituted(ctx, value, unclamped, ask=True) if state.lengths else value


def usual(ctx: Context, size: Integer) -> Integer:
    """The integer without the clamps of the windows that are known here to be inside."""
    return size if isinstance(size, int) else as_integer(usual_value(ctx, size.value))


def expected(ctx: Context, size: Integer) -> int | None:
    """The size if it is comptime, or would be but for a clamp, as that of `x[i:i + 3]` is."""
    if isinstance(size, int):
        return size
    (size,), _ = unguarded(ctx, [size])
    cut = ctx.arrays.lengths.get(size.value) if isinstance(size, Scalar) else None
    length = _window_length(ctx, cut) if cut else size
    return length if isinstance(length, int) and length >= 0 else None


def upper_bound(ctx: Context, size: Integer, depth: int = 0) -> Integer | None:
    """A size that is the same in all units, and that this one never exceeds."""
    if isinstance(size, int) or is_uniform(ctx, size):
        return size
    if depth > _DEEPEST or (made := size.value.op) is None:
        return None
    if cut := ctx.arrays.lengths.get(size.value):
        # Bounds of different signs count from different ends, and can then be further apart.
        length = _window_length(ctx, cut)
        if length is not None and holds(ctx, "le", 0, length) is TRUE:
            return length
        return upper_bound(ctx, cut.axis_size, depth + 1)
    if made.name not in ("select", "min", "max", "mul"):
        return None
    bounds = [upper_bound(ctx, as_integer(x), depth + 1) for x in made.args[-2:]]
    known = [bound for bound in bounds if bound is not None]
    if len(known) == 2:
        return compute(ctx, "max" if made.name == "select" else made.name, *known)
    return known[0] if known and made.name == "min" else None
