"""The decorator, and what happens on the host at each call.

The first call with some shapes, strides and types makes a `_Plan`. Later ones only look it up,
allocate the results and launch.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, overload

import numpy as np

from cubepy.compiler import Options
from cubepy.errors import ArgumentTypeError, ArgumentValueError, CompileError, LaunchError
from cubepy.ir.types import DType, f64, scalar_type
from cubepy.kernel import Helper, Kernel
from cubepy.lang.annotations import declared_parameters
from cubepy.lang.types import COMPTIME, Array
from cubepy.launch import foreign
from cubepy.launch.lookup import comptime_key
from cubepy.runtime import devices, operator_context
from cubepy.runtime.conversions import host_array, refuse_masked
from cubepy.runtime.interop import importing, pytorch
from cubepy.runtime.tensor import Tensor, repeats_items
from cubepy.support.untraced import is_traced, untraced
from cubepy.ufuncs import code, layout, libraries
from cubepy.ufuncs.code import Operand, Wiring
from cubepy.ufuncs.layout import Form
from cubepy.ufuncs.libraries import library_of

_KEPT_PLANS = 512
_NUMBERS = frozenset([bool, int, float, complex])
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class Ufunc(Helper):
    """What `@cubepy.ufunc` makes. The host calls it on arrays, and kernels on numbers or arrays."""

    _is_elementwise = True
    _options = Options()

    @functools.cached_property
    def _plans(self) -> dict[Hashable, _Plan]:
        return {}

    @functools.cached_property
    def _kernels(self) -> dict[Wiring, Kernel]:
        return {}

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function)

    @functools.cached_property
    def _arity(self) -> int:
        """How many arguments need no binding, or -1."""
        parameters = self._signature.parameters.values()
        is_plain = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        return len(parameters) if is_plain and not self._comptime else -1

    @functools.cached_property
    def _comptime(self) -> frozenset[str]:
        declared = declared_parameters(self)
        return frozenset(name for name in declared if declared[name].role == "comptime")

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Applies the function to each item of the arguments, broadcast as in NumPy."""
        if is_traced():
            return _call_untraced(self, *args, out=out, **kwargs)
        keywords: tuple[str, ...] = ()
        if kwargs or len(args) != self._arity:
            args, keywords = self._bound(args, kwargs)
        outs = () if out is None else out if out.__class__ is tuple else (out,)
        key: list[Any] = [keywords, len(outs)]
        values = [*args, *outs]
        for n, x in enumerate(values):
            if (kind := x.__class__) is Tensor:
                key += x._key, x._shape, x._strides
            elif kind in _NUMBERS:
                key.append(kind)
            else:
                values[n] = _noted(self, x, key, is_out=n >= len(args))
        if (plan := self._plans.get(facts := (*key,))) is None or not plan.is_current():
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            plan = self._plans[facts] = _Plan(
                self, values[: len(args)], keywords, values[len(args) :]
            )
        results = plan.run(values)
        if outs:
            results = [made if x is None else x for x, made in zip(outs, results, strict=True)]
        return (*results,) if plan.is_tuple else results[0]

    def _bound(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.__name__}(): {error}") from None
        bound.apply_defaults()
        for name in self._comptime & bound.arguments.keys():
            bound.arguments[name] = _Constant(bound.arguments[name])
        return (*bound.args, *bound.kwargs.values()), (*bound.kwargs,)

    def __repr__(self) -> str:
        return f"<cubepy.ufunc {self.__qualname__}>"


_call_untraced = untraced(Ufunc.__call__)


class _Constant:
    """An argument that is neither a number nor an array, or is declared `Comptime`."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _noted(ufunc: Ufunc, x: Any, key: list[Any], is_out: bool) -> Any:
    """The argument in a form that a plan takes. It adds to `key` all that a plan depends on."""
    if x.__class__ is np.ndarray and (is_out or importing.is_regular(x)):
        key += x.shape, x.strides, x.dtype, x.flags.num
    elif pytorch.is_torch(x):
        key += x.shape, x.stride(), x.dtype, x.device
    elif isinstance(x, Tensor):
        key += x._key, x._shape, x._strides
    elif isinstance(x, np.generic) and scalar_type(x.dtype) and not is_out:
        key.append(x.__class__)
    elif isinstance(x, np.ndarray):
        refuse_masked(x)
        x = np.asarray(x) if is_out else np.array(x, x.dtype.newbyteorder("="))
        key += x.shape, x.strides, x.dtype, x.flags.num
    elif importing.offers_memory(x):
        return _noted(ufunc, importing.from_dlpack(x), key, is_out)
    elif is_out:
        key.append(x.__class__)
    elif isinstance(x, list | tuple | range) or hasattr(x, "__array__"):
        return _noted(ufunc, host_array(x, None), key, is_out)
    else:
        x = x if isinstance(x, _Constant) else _Constant(x)
        key.append(comptime_key(x.value, f"argument of {ufunc.__name__}"))
    return x


class _Plan:
    """How to make a call whose arguments have the shapes, strides and types of these."""

    def __init__(
        self, ufunc: Ufunc, args: Sequence[Any], keywords: tuple[str, ...], outs: Sequence[Any]
    ) -> None:
        self.ufunc, self.keywords, self.count = ufunc, keywords, len(args)
        values = [*args, *outs]
        self.libraries = {n: found for n, x in enumerate(values) if (found := library_of(x))}
        for n, x in enumerate(outs, len(args)):
            if x is not None and n not in self.libraries:
                raise self._refuse(
                    f"out must be an array, not {type(x).__name__}", ArgumentTypeError
                )
        self.forms = {n: library.form(values[n]) for n, library in self.libraries.items()}
        self.types = [self._type_of(x) for x in values]
        self.constants = {n: x.value for n, x in enumerate(args) if isinstance(x, _Constant)}
        self.shape = self._broadcast_shape()
        ranks = {
            n: (x.rank, getattr(values[n], "is_cuda", False)) for n, x in self.libraries.items()
        }
        first = max(ranks, key=ranks.__getitem__, default=None)
        like, library = (
            (None, libraries.CUBEPY) if first is None else (values[first], self.libraries[first])
        )
        self.client = like.client if isinstance(like, Tensor) else None
        self.default = devices.client() if first is None else None
        self.results = results = self._results(self.types[: len(args)])
        self.is_tuple = results.is_tuple
        if outs and len(outs) != len(results.types):
            raise self._refuse(f"out must have {len(results.types)} arrays, not {len(outs)}")
        self.given = [n for n in self.forms if n >= len(args)]
        for n in self.given:
            self._check_out(values[n], n, results.types[n - len(args)])
        ruling = [self.forms[n] for n in self.given or self.forms]
        self.order = layout.memory_order(self.shape, ruling)
        self.dense = Form(self.shape, layout.dense_strides(self.shape, self.order))
        self.library, self.ints = library, [n for n, x in enumerate(args) if x.__class__ is int]
        self.narrow = self._narrow_results()
        self.makers = [
            [library.maker(like, self.dense, t.dtype) for t in types]
            for types in (results.types, self.narrow[1] if self.narrow else ())
        ]
        self.reaches = {
            n: [end * self.types[n].itemsize for end in form.reach()]
            for n, form in self.forms.items()
        }
        self._launches: dict[tuple[int, ...], Callable[[list[Any]], None]] = {}

    def is_current(self) -> bool:
        return self.results.is_current() and (
            self.default is None or self.default is devices.client()
        )

    def _refuse(self, why: str, kind: type[LaunchError] = ArgumentValueError) -> LaunchError:
        return kind(f"{self.ufunc.__name__}: {why}")

    def _type_of(self, x: Any) -> Any:
        """The annotation of one item of it."""
        if x is None or isinstance(x, _Constant):
            return Annotated[Any, COMPTIME]
        if x.__class__ in _NUMBERS:
            return x.__class__
        dtype = library.dtype(x) if (library := library_of(x)) else x.dtype
        if (found := scalar_type(dtype)) is None:
            raise self._refuse(
                f"a ufunc takes arrays of numbers, not of {dtype}", ArgumentTypeError
            )
        return found

    def _broadcast_shape(self) -> tuple[int, ...]:
        shapes = [form.shape for form in self.forms.values()]
        try:
            return tuple(np.broadcast_shapes(*shapes))
        except ValueError:
            listed = " and ".join(map(str, shapes))
            raise self._refuse(f"the shapes {listed} cannot be broadcast together") from None

    def _results(self, types: Sequence[Any]) -> code.Results:
        reads = tuple(Operand(n, None) for n in range(len(types)))
        # An `out` of f64 makes the kernel's `float` 64 bits wide, as any such argument does.
        wiring = Wiring(
            (*types, *(t for t in self.types[len(types) :] if t is f64), int), reads, self.keywords
        )
        values = [self.constants.get(n, 0) for n in range(len(wiring.annotations))]
        return code.results_of(
            self.ufunc, wiring, values, (self.client or devices.client())._target
        )

    def _narrow_results(self) -> tuple[DType, tuple[DType, ...]] | None:
        """As in NumPy, `add(bytes, 1)` gives bytes. The int's type is the arrays', if it fits."""
        sized = [t.dtype for t in self.types[: self.count] if isinstance(t, DType) and t.is_integer]
        if not (self.ints and sized and any(self.results.are_ints)):
            return None
        if (common := scalar_type(np.result_type(*sized))) is None or not common.is_integer:
            return None
        with contextlib.suppress(CompileError):
            found = self._results([common if t is int else t for t in self.types[: self.count]])
            pairs = zip(self.results.types, found.types, self.results.are_ints, strict=True)
            return common, tuple(
                new if is_int and new.is_integer else old for old, new, is_int in pairs
            )
        return None

    def _check_out(self, out: Any, n: int, result: DType) -> None:
        form, dtype = self.forms[n], self.types[n]
        if form.shape != self.shape:
            raise self._refuse(f"out must have the shape {self.shape}, not {form.shape}")
        if _KIND_ORDER[result.kind] > _KIND_ORDER[dtype.kind]:
            raise self._refuse(f"cannot store {result} in an out of {dtype}", ArgumentTypeError)
        if isinstance(out, np.ndarray) and not importing.is_regular(out):
            raise self._refuse("out must be aligned, and in the machine's byte order")
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise self._refuse("cannot write to out: it is read-only")
        if isinstance(out, Tensor) and out._layout.read_only:
            raise self._refuse(f"cannot write to out: it is {out._layout.read_only}")
        if repeats_items(*form):
            raise self._refuse("cannot write to out: it is broadcast, so its items overlap")

    def run(self, values: list[Any]) -> list[Any]:
        makers = self.makers[0]
        if self.narrow and all(
            self.narrow[0].min <= values[n] <= self.narrow[0].max for n in self.ints
        ):
            makers = self.makers[1]
        twins: tuple[int, ...] = ()
        if not self.given:
            values[self.count :] = [make() for make in makers]
        else:
            for n, make in enumerate(makers, self.count):
                values[n] = make() if values[n] is None else values[n]
            if (found := self._twins(values)) is None:
                return self._through_copies(values)
            twins = found
        if 0 not in self.shape:
            if (launch := self._launches.get(twins)) is None:
                launch = self._launches[twins] = self._launch_for(twins)
            launch(values)
        return values[self.count :]

    def _twins(self, values: list[Any]) -> tuple[int, ...] | None:
        """Each `out` and input that are the same items, in pairs. None for any other overlap."""
        if operator_context.is_tracing():
            return ()
        addresses = {n: library.address(values[n]) for n, library in self.libraries.items()}
        found: tuple[int, ...] = ()
        for out in self.given:
            first, (low, high) = addresses[out], self.reaches[out]
            for n, address in addresses.items():
                if (
                    n != out
                    and first + low < address + self.reaches[n][1]
                    and address + self.reaches[n][0] < first + high
                ):
                    if n >= self.count or (address, self.types[n]) != (first, self.types[out]):
                        return None
                    if layout.stretched(self.forms[n], self.shape) != layout.stretched(
                        self.forms[out], self.shape
                    ):
                        return None
                    found += out, n
        return found

    def _through_copies(self, values: list[Any]) -> list[Any]:
        """NumPy's result where `out` overlaps an input: as if all had been read first."""
        outs, args = (
            values[self.count :],
            [x.value if isinstance(x, _Constant) else x for x in values[: self.count]],
        )
        made = [
            (library_of(x) or self.library).maker(x, self.dense, self._type_of(x).dtype)()
            for x in outs
        ]
        split = len(args) - len(self.keywords)
        self.ufunc(
            *args[:split], out=(*made,), **dict(zip(self.keywords, args[split:], strict=True))
        )
        for out, result in zip(outs, made, strict=True):
            out[...] = result
        return outs

    def _launch_for(self, twins: tuple[int, ...]) -> Callable[[list[Any]], None]:
        """An input that is also an `out` is passed once, so that the kernel knows they are one."""
        total = self.count + len(self.results.types)
        forms = {
            n: self.forms.get(n, self.dense)
            for n in range(total)
            if n in self.forms or n >= self.count
        }
        lengths, found = layout.loops_for(self.shape, self.order, [*forms.values()])
        accesses, same = (
            dict(zip(forms, found, strict=True)),
            dict(zip(twins[1::2], twins[::2], strict=True)),
        )
        passed = [n for n in range(total) if n not in same]

        def operand(n: int) -> Operand:
            access = accesses.get(n := same.get(n, n))
            return Operand(
                passed.index(n), access and access.loops, bool(access and access.is_flat)
            )

        annotations = tuple(
            self.types[n] if n not in accesses else Array if accesses[n].is_flat else Tensor
            for n in passed
        )
        operands = tuple(map(operand, range(total)))
        wiring = Wiring(annotations, operands[: self.count], self.keywords, operands[self.count :])
        if (kernel := self.ufunc._kernels.get(wiring)) is None:
            kernel = self.ufunc._kernels[wiring] = code.kernel_for(
                self.ufunc, wiring, self.ufunc._options
            )
        extent = (*lengths[:-3:-1], math.prod(lengths[:-2]))[: max(len(lengths), 1)]
        arguments, constants = kernel._dispatcher._arguments, self.constants
        views = [
            (place, self.libraries.get(n, self.library).view, *form)
            for place, n in enumerate(passed)
            if n in accesses and (form := accesses[n].form)
        ]
        launcher = kernel.forall(extent)

        def launch(values: list[Any]) -> None:
            leaves = (
                [constants.get(n, values[n]) for n in passed] if constants or same else values[:]
            )
            for place, view, shape, strides in views:
                leaves[place] = view(leaves[place], shape, strides)
            foreign.launch_any(arguments, launcher, leaves)

        return launch


@overload
def ufunc(function: Callable[..., Any], /) -> Ufunc: ...
@overload
def ufunc(*, fast_math: bool = ...) -> Callable[[Callable[..., Any]], Ufunc]: ...
def ufunc(function: Any = None, /, *, fast_math: bool = False) -> Any:
    """Makes a function of numbers one of arrays, with NumPy's broadcasting. It may return a tuple.

    A call takes `out=`. NumPy's arrays give a NumPy array, torch's tensors give torch's, and
    anything else a `Tensor`. `fast_math` is as for `@cube`.
    """

    def decorate(function: Any) -> Ufunc:
        made = Ufunc(function)
        if "out" in inspect.signature(made._function).parameters:
            message = "a ufunc cannot have a parameter named `out`"
            raise CompileError(message, made._location, "return the result instead")
        made._options = Options(fast_math=fast_math)
        return made

    return decorate if function is None else decorate(function)
