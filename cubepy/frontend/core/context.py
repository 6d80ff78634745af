"""The state of one lowering: the IR builder, the frames of inlined calls, and the variables.

Nearly every function of the frontend takes a `Context`, as `ctx`.
"""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubepy.errors import CompileError, CubeError, Location
from cubepy.frontend.core import limits
from cubepy.frontend.core.aliases import Aliases
from cubepy.frontend.core.array_state import ArrayState
from cubepy.frontend.core.guards import Guards, is_tensor
from cubepy.frontend.core.lost_changes import Change, Changes
from cubepy.frontend.core.may_alias import MayAlias
from cubepy.frontend.core.placement import Placement
from cubepy.frontend.core.values import (
    NOT_SET,
    Complex,
    Consumer,
    Generator,
    Kind,
    Partition,
    Record,
    RunTimeDict,
    RunTimeForm,
    Scalar,
    Unreadable,
    at_run_time,
    describe,
    is_comptime,
    is_plain_tuple,
    literal,
    make_tuple,
)
from cubepy.ir.builder import Builder
from cubepy.ir.facts import Grid
from cubepy.ir.nodes import FALSE, TRUE, Buffer, Const, Region, Value, clock
from cubepy.ir.nodes import const as make_const
from cubepy.ir.reports import Fault, Print
from cubepy.ir.target import Target
from cubepy.ir.types import DType, i32

Node = ast.stmt | ast.expr | ast.pattern
Handler = TypeVar("Handler", bound=Callable[..., Any])
_HANDLERS: dict[type, Callable[[Context, Any], Any]] = {}

_UNSUPPORTED = {
    "Try": "`try`",
    "TryStar": "`try`",
    "With": "`with`",
    "Global": "`global`",
    "Import": "`import`",
    "ImportFrom": "`import`",
    "ClassDef": "a class definition",
    "Yield": "`yield` inside an expression",
    "YieldFrom": "`yield from` inside an expression",
    "Await": "`await`",
    "SetComp": "a set comprehension",
    "Starred": "`*` in this place",
}
_HINTS = {
    "Yield": "nothing can be sent to a generator: make the `yield` a statement of its own",
    "YieldFrom": "a generator's result cannot be read: make this a statement of its own",
    "Global": "a kernel reads globals at compile time, and cannot change them",
    "Import": "import it outside the kernel",
    "ImportFrom": "import it outside the kernel",
}

_OUTDATED = Unreadable(
    "this view was selected by a run-time index, and its array has changed since",
    "index the array again",
)


def lowers(*nodes: type) -> Callable[[Handler], Handler]:
    """Registers the function that lowers these kinds of syntax."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(nodes, handler))
        return handler

    return register


@dataclass(eq=False)
class Frame:
    """One inlined call, or the scope of a comprehension."""

    name: str
    function: FunctionType  # whose file, globals and closure the code has
    lines: list[str]
    locals: frozenset[str]
    caller: Location | None = None
    enclosing: Frame | None = None
    bound: dict[Any, Any] = field(default_factory=dict)  # type variables
    returns: Any = None  # the declared type
    is_kernel: bool = False
    reported_at: Location | None = None  # in a built-in that is kernel code: the user's call
    captured: bool = False  # a function was defined in it, which may outlive the call
    type_names: dict[str, Any] = field(default_factory=dict)  # seen only by annotations
    is_plain: bool = False  # it has no decorator, so its annotations convert nothing
    # For `raise`: the depth of run-time control flow at the call, and its tests so far.
    nesting: int = 0
    has_comptime_test: bool = False
    has_run_time_test: bool = False
    consumer: Consumer | None = None  # in a generator, what takes its items

    def variable(self, name: str) -> Hashable:
        """What identifies a local in every call of this function."""
        return self.function.__code__, self.name, name

    def scope_of(self, name: str) -> Frame | None:
        """This frame or the nearest around it that has such a local."""
        frame: Frame | None = self
        while frame and name not in frame.locals:
            frame = frame.enclosing
        return frame


class Allocation(NamedTuple):
    location: Location | None
    time: int


class Write(NamedTuple):
    """A store or an atomic, for `write_through`. Only a plain store has the last four fields."""

    time: int
    buffer: Buffer
    location: Location | None
    place: Any = None
    byte: int = 0  # within the item
    value: Value | None = None
    through: Record | None = None  # the copy whose change this is

    def has_run(self, ctx: Context) -> bool:
        """Whether it runs on every path to the code that is being lowered."""
        return ctx.b.recalled(("write", self.time)) is not None


class Binding(NamedTuple):
    """A variable's value, with the line that assigned it and the `clock()` at that time."""

    value: Any
    location: Location | None
    made: int


# `(frame, name)` for a variable, and `(record, index)` for a field that was assigned.
Key = tuple[Any, Any]
# Oldest binding first, so that what a branch changed is found without looking at the rest.
Environment = dict[Key, Binding]


def put(env: Environment, key: Key, value: Any, location: Location | None) -> None:
    env.pop(key, None)
    env[key] = tuple.__new__(Binding, (value, location, clock()))  # faster than `Binding(...)`


def bound_since(env: Environment, time: int) -> list[Key]:
    return [*itertools.takewhile(lambda key: env[key].made > time, reversed(env))][::-1]


@dataclass
class Path:
    """One control-flow path to this point: the condition for being on it, and its variables."""

    flag: Value
    env: Environment


# By where the path goes: "next" to the following statement, and "break", "continue" and "return"
# where Python does. "done" leaves a `while` whose test has failed.
Paths = dict[str, Path]


class Context:
    frame: Frame

    def __init__(
        self, builder: Builder, grid: Grid, target: Target, float_type: DType, checked: bool
    ) -> None:
        self.b = builder
        self.grid = grid
        self.float = Kind(float_type, True)
        self.checked = checked
        self.target = target
        self.debug = target.has("debugger")
        self.guards = Guards()
        self.partitions: list[Partition] | None = None  # a tile kernel's; None in any other
        self.paths: Paths = {"next": Path(TRUE, {})}
        self.nesting = self.loop_depth = self.call_depth = self.steps = 0
        self.unroll_factor = 1  # how many copies of this code the unrolled loops around it make
        self.from_end = 0  # how many computed comptime indexes might count from the end
        self.in_comptime = False  # inside the argument of `comptime(...)`
        self.derivative_order = 0  # how many times this code will be differentiated
        self.size_limit = limits.SIZE
        self.inlined: set[ast.AST] = set()
        self.allocations: dict[Buffer, Allocation] = {}
        self.tables: dict[Hashable, Buffer] = {}
        self.weak_tables: set[Buffer] = set()  # whose items are `int` or `float`
        self.table_names: dict[int, str] = {}  # by the id of a NumPy array
        # The types that each loop's variables settled on, from which to start if it is met again.
        self.loop_structures: dict[Hashable, Any] = {}
        self.placement = Placement()
        self.may_alias = MayAlias()
        self.aliases = Aliases()
        self.arrays = ArrayState()
        self.changes = Changes()
        self.writes: list[Write] = []
        self.refreshed: dict[Key, int] = {}  # when a copy's field was last loaded again
        # The lists that were looped over, and their lengths.
        self.iterated_lists: list[tuple[Record, int]] = []
        # By id: a Python iterator, the region and loop depth it was made in, and if it is spent.
        self.iterators: dict[int, tuple[Any, Region, int, bool]] = {}
        self.run_time_forms: dict[int, RunTimeForm] = {}  # by id, until the iterator advances
        self.plain_functions: dict[FunctionType, Any] = {}  # as kernel code
        self.reach: dict[Hashable, Guards] = {}  # by plain function and argument classes
        self.instance_fields: dict[type, tuple[str, ...]] = {}  # of each plain class that was made
        self.maybe_unset: frozenset[Hashable] = frozenset()  # see `variants.MayBeUnset`
        self.ruled_out_by: dict[Value, list[Value]] = {}  # a flag, and tests that make it false
        # Whether a loop may know only its first trip's values, and the errors that may come of it.
        self.is_first_trip = False
        self.deferred_errors: tuple[CompileError, ...] = ()
        self.walked: frozenset[Generator] = frozenset()  # replaced, so that a checkpoint saves it
        self.decorated: dict[int, Any] = {}  # by id: plain functions to compile, for their wrappers
        self._numbers: dict[Buffer, int] = {}

    @property
    def env(self) -> Environment:
        return self.paths["next"].env

    def bind(self, key: Key, value: Any) -> None:
        put(self.env, key, value, self.b.location)
        if isinstance(value, Record):
            self.changes.note_derived(self.env[key], value)

    def rebind(self, key: Key, value: Any, location: Location | None) -> None:
        """Replaces a value with another form of it. Unlike `bind`, this is not an assignment."""
        old = self.env.get(key)
        put(self.env, key, value, location)
        if old:
            self.changes.note_flow(old.made, self.env[key].made)

    def read(self, key: Key) -> Binding | None:
        """Looks up a variable or field for the kernel's code, and records that it was read."""
        self.changes.note_read(key, binding := self.env.get(key))
        return binding

    def note_change(self, change: Change) -> None:
        """For `lost_changes`. A helper's change counts only if the call is a whole statement."""
        statement = self.changes.statement
        is_own = self.frame.function is self.changes.kernel and not self.frame.enclosing
        if statement and (is_own or isinstance(statement.node, ast.Expr)):
            statement.changes.append(change)

    def note_write(self, buffer: Buffer, *details: Any) -> None:
        self.writes.append(write := Write(clock(), buffer, self.b.location, *details))
        self.b.remember(("write", write.time), TRUE)

    def fields(self, record: Record, env: Environment | None = None) -> list[Any]:
        """A record's current fields. With `env`, looking does not count as a read by the kernel."""
        find = self.read if env is None else env.get
        if part := record.part:
            if part.offset is None:
                pairs = zip(part.places.ravel().tolist(), record.initial, strict=True)
                return [b.value if (b := find((part.root, n))) else value for n, value in pairs]
            is_current = all(map(operator.is_, self.fields(part.root, env), part.seen))
            return list(record.initial) if is_current else [_OUTDATED] * len(record.initial)
        return [
            binding.value if (binding := find((record, n))) else value
            for n, value in enumerate(record.initial)
        ]

    def number(self, buffer: Buffer) -> int:
        """A small integer for the buffer, by which a view selects it at run time."""
        return self._numbers.setdefault(buffer, len(self._numbers))

    def locate(self, node: Node) -> Location:
        frame, line = self.frame, node.lineno
        if frame.reported_at:
            return frame.reported_at
        text = frame.lines[line - 1]
        end = node.end_col_offset if node.end_lineno == line else None
        file = frame.function.__code__.co_filename
        span = (file, line, frame.name, text, node.col_offset, end or 4 * len(text), frame.caller)
        return tuple.__new__(Location, span)  # faster than `Location(...)`, on a hot path

    @contextmanager
    def at(self, node: Node) -> Iterator[None]:
        outer, self.b.location = self.b.location, self.locate(node)
        yield
        self.b.location = outer

    def lower(self, node: Node) -> Any:
        """Lowers a statement, or an expression and gives its value."""
        outer, self.b.location = self.b.location, self.locate(node)
        if (handler := _HANDLERS.get(type(node))) is None:
            name = type(node).__name__
            what = _UNSUPPORTED.get(name, f"this syntax ({name})")
            raise self.error(f"{what} is not supported in a kernel", _HINTS.get(name, ""))
        self.steps += 1
        if self.steps + self.b.made > self.size_limit:
            raise self.too_large()
        value = handler(self, node)
        self.b.location = outer
        return value

    @property
    def size(self) -> int:
        """The work so far: each piece of syntax that was lowered, and each operation made."""
        return self.steps + self.b.made

    def error(self, message: str, hint: str = "") -> CompileError:
        return CompileError(message, self.b.location, hint)

    def too_large(self) -> CompileError:
        return self.error(
            f"the kernel grows past the limit of {limits.SIZE} expressions and operations",
            "unroll less, or turn repeated calls into a loop",
        )

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.nesting += 1
        if self.nesting > limits.NESTING:
            raise self.error(f"branches and loops are nested past the limit of {limits.NESTING}")
        yield
        self.nesting -= 1

    def python(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs Python at compile time. What it raises becomes an error at the user's line."""
        try:
            return function(*args, **kwargs)
        except CompileError as error:
            raise (error if error.location else self.error(error.message, error.hint)) from None
        except RecursionError:
            raise self.error("RecursionError at compile time") from None
        except CubeError as error:
            raise self.error(str(error)) from None
        except Exception as error:
            raise self.error(f"{type(error).__name__} at compile time: {error}") from error

    def as_python(self, value: Any) -> Any:
        """The value, with typed constants, and lists and own arrays of them, as Python's own."""
        if isinstance(value, Complex):
            if not is_comptime(parts := self.as_python(value.parts)):
                return value
            return complex(*parts) if value.weak else value.kind.type(*parts)
        if isinstance(value, Scalar) and isinstance(constant := value.value, Const):
            constant = value.wide if value.weak and isinstance(value.wide, Const) else constant
            return constant.value if value.weak else constant.type(constant.value)
        if isinstance(value, Record) and value.cls is list:
            items = [self.as_python(item) for item in self.fields(value)]
            return items if is_comptime(tuple(items)) else value
        if isinstance(value, Record) and value.cls in self.instance_fields:
            return self._as_instance(value)
        if isinstance(value, Record) and value.is_own:
            items = []
            for item in self.fields(value):
                items.append(self.as_python(item))
                if not is_comptime(items[-1]):
                    return value
            return np.array(items).reshape(value.shape)
        if isinstance(value, RunTimeDict):
            known = {key: self.as_python(item) for key, item in value.items.items()}
            return known if is_comptime((*known.values(),)) else value
        return (
            make_tuple(type(value), map(self.as_python, value)) if is_plain_tuple(value) else value
        )

    def _as_instance(self, record: Record) -> Any:
        pairs = zip(self.instance_fields[record.cls], self.fields(record), strict=True)
        fields = {name: self.as_python(value) for name, value in pairs if value is not NOT_SET}
        if not is_comptime((*fields.values(),)):
            return record
        instance = object.__new__(record.cls)
        for name, value in fields.items():
            object.__setattr__(instance, name, value)
        return instance

    def comptime(self, value: Any, what: str) -> Any:
        """The value as a Python object. If only run time knows it, the error calls it `what`."""
        if is_comptime(known := self.as_python(value)):
            return known
        raise self.error(
            f"{what} must be known at compile time, but this is {at_run_time(value)}",
            "it can depend only on literals, globals, Comptime[...] parameters and unrolled loops",
        )

    def comptime_int(self, value: Any, what: str) -> int:
        known = self.comptime(value, what)
        if not hasattr(known, "__index__") or is_tensor(known) or isinstance(literal(known), bool):
            raise self.error(f"{what} must be an integer, not {describe(known)}")
        return int(self.python(operator.index, known))

    def check(
        self, condition: Value, kind: str, message: str, *numbers: Value, shown: Print | None = None
    ) -> Value:
        """In a checked kernel, faults unless the condition holds. Returns an access mask."""
        if not self.checked or condition is TRUE:
            return TRUE
        args = [condition, *(numbers or [make_const(i32, 0)] * 2)]
        self.b.emit("check", args, fault=Fault(kind, message, self.b.location, shown))
        return condition

    def raise_unless(
        self,
        condition: Value,
        exception: type[Exception],
        message: str,
        *numbers: Value,
        shown: Print | None = None,
    ) -> None:
        """As an `assert`, but the launch raises one of Python's other built-in exceptions."""
        if self.checked and (condition := self.b.known(condition)) is not TRUE:
            fault = Fault("assert", message, self.b.location, shown, exception.__name__)
            self.b.emit("check", [condition, *(numbers or [make_const(i32, 0)] * 2)], fault=fault)

    def require(self, condition: Value, message: str) -> None:
        """As `check`, for a `ValueError`. A condition that is sure to fail is a compile error."""
        if condition is FALSE:
            raise self.error(message)
        self.check(condition, "value", message)
