"""A kernel's parameters, with structs taken apart, and the arguments that they accept."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, get_origin

import numpy as np

from cubepy.errors import ArgumentTypeError, ArgumentValueError, CompileError, Location
from cubepy.frontend.core.numbers import as_number, shown
from cubepy.frontend.core.values import Scalar
from cubepy.frontend.syntax import syntax_of
from cubepy.ir.facts import (
    Argument,
    ComptimeArgument,
    ScalarArgument,
    StructArgument,
    TensorArgument,
    TensorFacts,
    float_type,
)
from cubepy.ir.types import (
    BOOL,
    DType,
    ItemType,
    c64,
    complex_type,
    f32,
    f64,
    i32,
    i64,
    scalar_type,
)
from cubepy.lang.annotations import Declared, admits, declared_parameters, describe, item_type
from cubepy.lang.function import CubeFunction
from cubepy.lang.records import laid_out_as, record_type
from cubepy.lang.structs import parts_of, struct_info
from cubepy.lang.types import Tiled, Vector, VectorOf
from cubepy.runtime.tensor import Layout


class Parameter(NamedTuple):
    name: str  # with its path, as in `body.mass` or `up[1]`
    declared: Declared
    fields: tuple[Parameter, ...] = ()

    @property
    def is_tensor(self) -> bool:
        return self.declared.role in ("array", "tensor")

    @property
    def is_comptime(self) -> bool:
        return self.declared.role == "comptime"

    @property
    def cls(self) -> Any:
        """The class of one that has fields."""
        role, spelling, _ = self.declared
        if role == "partition":
            return Tiled
        return Vector if isinstance(spelling, VectorOf) else get_origin(spelling) or spelling

    def leaves(self) -> Iterator[Parameter]:
        if not self.fields:
            yield self
        for field in self.fields:
            yield from field.leaves()


def parameters_of(kernel: CubeFunction, absent: Collection[str] = ()) -> tuple[Parameter, ...]:
    """The optional leaves that `absent` names are given None, which makes them comptime."""
    declared = {"self": Declared("comptime")} | declared_parameters(kernel)
    found = []
    for name, parameter in inspect.signature(kernel._function).parameters.items():
        try:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise CompileError(f"a kernel cannot take `{parameter}`")
            found.append(_parameter(name, declared.get(name, Declared("any")), absent))
        except CompileError as error:
            raise CompileError(error.message, _location_of(kernel, name), error.hint) from None
    return tuple(found)


def _location_of(kernel: CubeFunction, name: str) -> Location:
    node, lines = syntax_of(kernel)
    arg = next(x for x in ast.walk(node.args) if isinstance(x, ast.arg) and x.arg == name)
    text, start = lines[arg.lineno - 1], arg.col_offset
    end = arg.end_col_offset if arg.end_lineno == arg.lineno else None
    return kernel._location._replace(line=arg.lineno, text=text, start=start, end=end or len(text))


def _parameter(name: str, declared: Declared, absent: Collection[str]) -> Parameter:
    if declared.role == "any":
        raise CompileError(
            f"the parameter `{name}` needs an annotation that cubepy knows",
            hint="use Array[T], Tensor[T], Comptime[...], a type such as f32 or int, or a @struct",
        )
    parts = parts_of(declared)
    if declared.role == "partition":
        parts = {"": Declared("tensor", declared.type), ".shape": Declared("comptime")}
    if declared.role == "tuple" and not parts:
        raise CompileError(
            f"the tuple `{name}` needs a type for each of its items",
            hint="write them out, as in tuple[int, int], or use Comptime[tuple]",
        )
    if parts and declared.optional:
        raise CompileError(f"`{name}` cannot be None: only a tensor or a number can be optional")
    if any(part.role == "partition" for part in parts.values()):
        raise CompileError(f"a partition must be a parameter of its own, not a part of `{name}`")
    if name in absent:
        return Parameter(name, Declared("comptime"))
    fields = (_parameter(name + suffix, part, absent) for suffix, part in parts.items())
    return Parameter(name, declared, tuple(fields))


def assemble(parameters: Sequence[Parameter], leaves: dict[str, Argument]) -> tuple[Argument, ...]:
    """Groups the leaves' arguments into one for each parameter."""
    carrier = float_type(leaves.values())

    def argument(parameter: Parameter) -> Argument:
        if parameter.fields:
            fields = tuple(map(argument, parameter.fields))
            return StructArgument(parameter.name, parameter.cls, fields)
        leaf = leaves[parameter.name]
        if isinstance(leaf, ScalarArgument) and leaf.weak and leaf.type.is_float:
            return dataclasses.replace(leaf, type=carrier)
        if isinstance(leaf, ScalarArgument) and leaf.weak and leaf.type.is_complex:
            return dataclasses.replace(leaf, type=complex_type(carrier))
        return leaf

    return tuple(map(argument, parameters))


def describe_arguments(
    kernel: str, parameters: Sequence[Parameter], values: Sequence[Any], aliased: int
) -> tuple[tuple[Argument, ...], dict[Any, Any]]:
    """What a compilation may know about the leaves' values, and the type variables they bind.

    Bit `n` of `aliased` says that leaf `n` overlaps another.
    """
    pairs = list(zip((leaf for p in parameters for leaf in p.leaves()), values, strict=True))
    run_time = [leaf.name for leaf, _ in pairs if not leaf.is_comptime]
    bound: dict[Any, Any] = {}
    found: dict[str, Argument] = {}
    order = sorted(
        enumerate(pairs),
        key=lambda item: (not item[1][0].is_tensor, not isinstance(item[1][1], np.generic)),
    )
    for n, (leaf, value) in order:
        where = f"`{leaf.name}` of {kernel}"
        if leaf.is_comptime:
            found[leaf.name] = ComptimeArgument(
                leaf.name, checked_comptime(where, leaf.declared.type, value)
            )
        elif leaf.is_tensor:
            facts = _facts(where, leaf.declared, value._layout, bound)
            flat = leaf.declared.role == "array"
            found[leaf.name] = TensorArgument(
                leaf.name, run_time.index(leaf.name), facts, flat, bool(aliased >> n & 1)
            )
        else:
            found[leaf.name] = scalar_argument(leaf, run_time.index(leaf.name), value, bound, where)
    return assemble(parameters, found), bound


def checked_comptime(where: str, declared: Any, value: Any) -> Any:
    accepted = {
        int: (int, np.integer),
        float: (int, float, np.integer, np.floating),
        bool: (int, np.bool_),
        str: (str,),
    }
    if isinstance(declared, type) and not isinstance(value, accepted.get(declared, object)):
        raise ArgumentTypeError(
            f"{where} is declared as Comptime[{declared.__name__}], "
            f"but is given {type(value).__name__}"
        )
    return int(value) if declared is int and isinstance(value, np.integer) else value


def _facts(where: str, declared: Declared, layout: Layout, bound: dict[Any, Any]) -> TensorFacts:
    if isinstance(declared.type, VectorOf):  # the frontend groups the numbers
        if declared.role == "tensor" and not (layout.ndim and layout.unit_stride):
            raise ArgumentValueError(f"{where} holds vectors, so its last axis must be contiguous")
        declared = declared._replace(type=declared.type.element)
    item: ItemType | None = scalar_type(layout.dtype) or record_type(layout.dtype)
    wanted = item_type(declared.type) if struct_info(declared.type) else record_type(declared.type)
    if wanted:
        item = laid_out_as(wanted, layout.dtype) or item
    if item is None or not admits(declared.type, item, bound):
        expected = describe(declared.type, bound) if declared.type is not None else "numbers"
        if wanted and struct_info(declared.type):
            expected += f", whose dtype is {wanted.dtype}"
        raise ArgumentTypeError(
            f"{where} needs items of {expected}, "
            f"but is given {scalar_type(layout.dtype) or layout.dtype}"
        )
    if declared.role == "array" and not layout.contiguous:
        raise ArgumentValueError(
            f"{where} is an Array, which must be contiguous: pass a contiguous copy, "
            "or declare it as Tensor[...]"
        )
    shape = (
        (layout.ndim, layout.contiguous, layout.unit_stride)
        if declared.role == "tensor"
        else (1, True, True)
    )
    rows_aligned = layout.rows_aligned or declared.role == "array"
    order = layout.by_columns, layout.forward, layout.whole_pieces
    order = order if declared.role == "tensor" else (False, True, False)
    sizes = layout.small, layout.offset
    return TensorFacts(item, *shape, layout.aligned, rows_aligned, *sizes, *order, layout.addressed)


def scalar_argument(
    leaf: Parameter, position: int, value: Any, bound: dict[Any, Any], where: str
) -> ScalarArgument:
    spelling = leaf.declared.type
    if isinstance(spelling, TypeVar) and spelling not in bound:
        own = scalar_type(value.dtype) if isinstance(value, np.generic) else None
        options = (
            [own] * bool(own)
            + [BOOL] * isinstance(value, bool)
            + [i32, i64] * isinstance(value, int)
            + [c64] * isinstance(value, complex)
            + [f32, f64]
        )
        if not any(admits(spelling, option, bound) for option in options if option):
            expected = describe(spelling, bound)
            raise ArgumentTypeError(
                f"{where} needs {expected}, but is given {type(value).__name__}"
            )
    dtype = item_type(spelling, bound)
    if not isinstance(dtype, DType):
        raise ArgumentTypeError(f"{where} must be a number, but {spelling} is {dtype} here")
    return ScalarArgument(leaf.name, position, dtype, spelling in (int, float, complex))


def as_scalar(value: Any, dtype: DType, where: str) -> Any:
    """A scalar argument as the Python number to pass, converted as a store would convert it."""
    if isinstance(value, np.ndarray) and value.shape == ():
        value = value[()]
    number: Any = value.item() if isinstance(as_number(value), Scalar) else as_number(value)
    if number is None and hasattr(value, "__index__") and not hasattr(value, "shape"):
        number = operator.index(value)
    if number is not None and dtype.is_complex:
        return complex(*(as_scalar(x, dtype.part, where) for x in (number.real, number.imag)))
    if not isinstance(number, int | float if dtype.is_float else int):
        expected = {"b": "a bool", "f": "a number", "c": "a number"}.get(dtype.kind, "an integer")
        expected = "a real number" if dtype.is_float and number is not None else expected
        raise ArgumentTypeError(f"{where} must be {expected}, not {type(value).__name__}")
    if not dtype.is_float:
        if dtype.min <= number <= dtype.max:
            return int(number)
    elif isinstance(number, float) and not math.isfinite(number):
        return number
    elif abs(number) < 2**1024:
        with np.errstate(over="ignore"):
            if math.isfinite(rounded := float(dtype(float(number)))):
                # The launch rounds an f32 as it packs it, and a `float` may need its other bits.
                return rounded if dtype.bits < 32 else float(number)
    raise ArgumentValueError(f"{where} is {shown(number)}, which does not fit in {dtype}")
