"""The values that a name can hold while a kernel is lowered.

A comptime value is the Python object itself, and a tuple is a Python tuple, whatever it holds. All
else is a `RunTime`. Only data is defined here: the operations on each class are in `objects`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from cubepy.errors import CompileError, Location
from cubepy.frontend.core.limits import ARRAY_ELEMENTS
from cubepy.ir.nodes import TRUE, Buffer, Value, clock
from cubepy.ir.types import BOOL, DType, ItemType, complex_type, i64, scalar_type
from cubepy.lang.types import Vector

if TYPE_CHECKING:
    from cubepy.frontend.core.context import Frame
    from cubepy.frontend.syntax import FunctionNode


class Kind(NamedTuple):
    """A number's type. `int`, `float` and `complex` are weak: they adopt the other operand's."""

    type: DType
    weak: bool = False

    @property
    def part(self) -> Kind:
        """The kind of `.real`."""
        return Kind(self.type.part, self.weak)

    def __repr__(self) -> str:
        python_name = {"f": "float", "c": "complex"}.get(self.type.kind, "int")
        return python_name if self.weak else self.type.name


INT, BOOLEAN = Kind(i64, True), Kind(BOOL)
_kind = functools.cache(Kind)  # several times as fast as making one


class RunTime:
    """Something that Python cannot compute with at compile time."""

    description: ClassVar[str] = "a value"

    def describe(self) -> str:
        """What it is, for a message."""
        return self.description


class ArrayValue(RunTime):
    """An array that is immutable here, though NumPy would update it in place: see `aliases`."""

    noun: ClassVar[str]
    site: Location | None = None  # what made it, if that could put it in memory: see `placement`


@dataclass(eq=False)
class Scalar(RunTime):
    """A number in the IR."""

    value: Value
    weak: bool = False
    is_literal: bool = False  # a cast of a literal, as in `i32(-1)`
    wide: Value | None = None  # the same float in a wider type: see `precision`
    factors: tuple[Any, ...] = ()  # the two numbers whose product this 16-bit float is

    @property
    def kind(self) -> Kind:
        return _kind(self.value.type, self.weak)

    @property
    def parts(self) -> tuple[Scalar, ...]:
        """The real numbers that it consists of."""
        return (self,)

    def describe(self) -> str:
        return str(self.kind)


class Complex(Scalar):
    """A complex number: two floats of one kind.

    No one IR value holds it, so code that needs a real number refuses it on reading `value`.
    """

    HINT = "take its .real, its .imag or its abs()"

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.real, self.imag, self.weak = real, imag, real.weak

    @property
    def value(self) -> Value:  # type: ignore[override]
        raise CompileError(f"this needs a real number, not {self.kind}", hint=self.HINT)

    @property
    def kind(self) -> Kind:
        return Kind(complex_type(self.real.value.type), self.weak)

    @property
    def parts(self) -> tuple[Scalar, Scalar]:
        return self.real, self.imag


Integer = int | Scalar


@dataclass(eq=False)
class View(RunTime):
    """An `Array` or `Tensor`. Offset and strides count the buffer's own items, or `unit`s."""

    name: str
    buffers: tuple[Buffer, ...]  # several once control flow has chosen between arrays
    which: Integer  # the `Context.number` of the buffer
    item: ItemType
    offset: Integer
    shape: tuple[Integer, ...]
    strides: tuple[Integer, ...]
    unit: int = 0  # bytes, for a view that looks inside the buffer's items or across them

    def describe(self) -> str:
        rank = "an array" if len(self.shape) == 1 else f"a {len(self.shape)}-D tensor"
        return f"{rank} of {self.item}"


@dataclass(eq=False)
class Tile(ArrayValue):
    """A tile. In the IR it is one value, `element`, which may be broadcast along some axes."""

    shape: tuple[int, ...]
    element: Scalar

    noun = "tile"

    def describe(self) -> str:
        return f"a tile of {self.element.kind} with shape {self.shape}"


@dataclass(eq=False)
class Partition(RunTime):
    """A tensor of which each instance of a tile kernel has one tile."""

    view: View
    shape: tuple[int, ...]

    description = "a partition"


class Part(NamedTuple):
    """Some elements of an array in registers, as an index selects them: see `array_parts`."""

    root: Record
    places: np.ndarray[Any, Any]  # among the root's elements
    offset: Value | None = None  # what run-time indexes add to each place
    offsets: tuple[int, ...] = (0,)  # the values that it may have
    mask: Value = TRUE  # whether those indexes are within bounds
    seen: tuple[Any, ...] = ()  # the root's elements when they were last selected by the offset


@dataclass(eq=False)
class Record(RunTime):
    """A mutable object: a list, an instance of a user's class, or an array (`Vector`) of any rank.

    Assigning a field binds the key `(record, index)` in the environment, like a variable. So fields
    merge at branches as variables do, and `initial` has only the values that it was made with.
    """

    cls: Any  # the user's class, `Vector` or `list`
    initial: tuple[Any, ...]
    # The place, type and byte offset in memory that it was loaded from: see `write_through`.
    source: tuple[Any, Any, int] | None = None
    loaded: int = 0  # the `clock` when it was read from there
    frozen: str = ""  # if it cannot be changed, the reason to give
    # Where control flow selected it or another, while it had other names: see `may_alias`.
    selected_at: Location | None = None
    created: int = field(default_factory=clock)
    # The rest is for arrays, whose fields are their elements, row by row.
    shape: tuple[int, ...] = ()
    part: Part | None = None  # makes it a view, whose fields are those of another array
    is_own: bool = False  # NumPy's functions made it, so `+=` changes it in place
    sites: frozenset[Hashable] = frozenset()  # see `placement`

    def __post_init__(self) -> None:
        if self.cls is Vector and not self.shape:
            self.shape = (len(self.initial),)

    @property
    def root(self) -> Record:
        return self.part.root if self.part else self

    def key(self, index: int) -> tuple[Record, int]:
        """A field's key in the environment."""
        return (self.part.root, int(self.part.places.flat[index])) if self.part else (self, index)

    def describe(self) -> str:
        if len(self.shape) == 2:
            return f"a matrix of {self.shape[0]}x{self.shape[1]}"
        if len(self.shape) > 2:
            return f"an array of shape {self.shape}"
        name: str = self.cls.__name__
        return f"a {name.lower()} of {len(self.initial)}" if name in ("Vector", "list") else name


@dataclass(eq=False)
class Iteration(RunTime):
    """What a `for` loop walks: `item(n)` gives the value of trip `n`, for `n` below `count`."""

    count: Integer
    item: Callable[[Integer], Any]
    unrolled: bool = False
    if_empty: Callable[[], Any] | None = None  # the loop variable after no trips
    # For an iterator, which can be walked only once: how many loops it was made inside.
    one_shot_depth: int | None = None
    spent: bool = False
    max_count: int | None = None  # a comptime bound on a run-time count, which lets it unroll
    # The same items from run-time loops, for a body that is too large to unroll.
    rolled: Callable[[], Iteration | Generator] | None = None
    rolls_for_indexes: bool = False  # use `rolled` only if the items do nothing but index tensors

    description = "an iterator"


class RunTimeForm(NamedTuple):
    """How to make a Python iterator again as kernel code, should it be too long to unroll."""

    iterator: Any
    make: Callable[[], Any]
    is_endless: bool
    is_product: bool


class Consumer(NamedTuple):
    """What takes a generator's items: the body of a `for` loop, or a step of `sum` or the like."""

    take: Callable[[Any], None]  # lowers it for one item; it may leave by any path
    keys: list[Any]  # the variables that it may assign
    unrolled: bool = False  # the generator should unroll its loops of a comptime length
    is_counted: bool = False  # the number of items must be comptime


@dataclass(eq=False)
class Generator(RunTime):
    """An iterator whose items come only in order: see `generators`."""

    run: Callable[[Consumer], None]  # lowers its code, with the consumer's at each `yield`
    loop_depth: int  # how many loops it was made inside
    unrolled: bool = False

    description = "a generator"


@dataclass(eq=False)
class Closure(RunTime):
    """A lambda or function defined inside a kernel."""

    node: FunctionNode
    frame: Frame
    defaults: dict[str, Any]
    created: int = field(default_factory=clock)

    description = "a function"


@dataclass(eq=False)
class Method(RunTime):
    """A function that is bound to its receiver."""

    function: Any
    receiver: Any
    built_in: bool = False  # `function` is the frontend's own, and takes the context first
    name: str = ""  # as the kernel spelt it
    created: int = field(default_factory=clock)

    description = "a method"


@dataclass(eq=False)
class Super(RunTime):
    """What `super()` gives in a method of `cls`."""

    cls: type
    receiver: Any

    description = "super()"


@dataclass(eq=False)
class RunTimeDict(RunTime):
    """A dict with run-time values, such as a `**` parameter holds. It cannot change."""

    items: dict[Any, Any]
    created: int = field(default_factory=clock)

    description = "a dict"


@dataclass(eq=False)
class FString(RunTime):
    """An f-string with run-time numbers in it: text, and `(Field, Scalar)` pairs."""

    parts: list[Any]

    description = "a string"


@dataclass(eq=False)
class Unreadable(RunTime):
    """A variable that cannot be read, and why. `{name}` in the message stands for its name."""

    message: str
    hint: str = ""
    is_unset: bool = False  # some path does not assign it
    sites: tuple[Location, ...] = ()  # it could be read if the arrays made there were in memory


# A placeholder that merges with anything: for a variable that a flag guards until it is set, and
# for the result of a call that is sure to raise.
NOTHING = object()
UNSET = object()  # the option of a `Variant` in which its variable has no value


@dataclass(eq=False)
class Variant(RunTime):
    """One of several values with no common type, such as None or a number: see `variants`."""

    keys: tuple[Hashable, ...]  # what tells the options apart
    flags: tuple[Scalar, ...]  # exactly one is true
    options: tuple[Any, ...]

    def describe(self) -> str:
        return " or ".join(dict.fromkeys(describe(x) for x in self.options if x is not UNSET))


NOT_SET = Unreadable("`{name}` is not set by the code that makes this object")


def contained_values(value: Any) -> Iterable[Any]:
    """What a tuple, dict, variant or method holds. A record's fields are not here."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, RunTimeDict):
        return value.items.values()
    if isinstance(value, Variant):
        return value.options
    return (value.receiver,) if isinstance(value, Method) else ()


def class_of(value: Any) -> Any:
    return value.cls if isinstance(value, Record) else type(value)


def literal(value: Any) -> bool | int | float | None:
    """A comptime number as Python's own. NumPy's default types count as plain numbers."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.int64):
        return int(value)
    return float(value) if isinstance(value, float) else None


def is_host_vector(value: Any) -> bool:
    """Whether it is a NumPy array that can stand for a vector or a matrix."""
    has_axes = isinstance(value, np.ndarray) and value.ndim > 0
    return has_axes and 0 < value.size <= ARRAY_ELEMENTS and scalar_type(value.dtype) is not None


def make_tuple(like: type[Any], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple or named tuple of these items."""
    made: tuple[Any, ...] = tuple.__new__(like, items)
    return made


def is_plain_tuple(value: Any) -> bool:
    """A tuple, or a named tuple: one that is nothing but its items."""
    return type(value) is tuple or (isinstance(value, tuple) and is_named_tuple(type(value)))


def is_named_tuple(cls: Any) -> bool:
    """Whether it is a named tuple's class that overrides neither construction nor item access."""
    if not (isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return False
    maker = next(base for base in cls.__mro__ if "__new__" in vars(base))
    kept = ("__init__", "__len__", "__iter__", "__getitem__")
    return "_fields" in vars(maker) and all(getattr(cls, n) is getattr(tuple, n) for n in kept)


def is_comptime(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_comptime, value))
    if isinstance(value, slice):
        return is_comptime((value.start, value.stop, value.step))
    return not isinstance(value, RunTime)


def describe(value: Any) -> str:
    """What a value is, for a message."""
    if isinstance(value, RunTime):
        return value.describe()
    if isinstance(value, tuple):
        return type(value).__name__ if hasattr(value, "_fields") else f"a tuple of {len(value)}"
    if isinstance(value, np.ndarray):
        return f"ndarray with shape {value.shape}"
    if isinstance(value, DType | type):
        return f"the type {getattr(value, '__name__', value)}"
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return "a function"
    return "None" if value is None else type(value).__name__


def noun_of(sequence: Any) -> str:
    """As `describe` with no length, for a message that gives the length itself."""
    return describe(sequence).partition(" of ")[0]


def at_run_time(value: Any) -> str:
    """As `describe`, for a message that stresses it is not comptime: "a run-time f32"."""
    return "a run-time " + describe(value).removeprefix("a ").removeprefix("an ")
