"""A Python function that cubepy compiles."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from types import FunctionType, MethodType
from typing import Any, Self, TypeVar

from cubepy.errors import CompileError, CubeError, Location
from cubepy.lang.source import source_candidates

Rule = TypeVar("Rule")


class CubeFunction:
    """What `@cube` makes. Kernels call it, and it is inlined there."""

    __name__: str
    __qualname__: str
    _is_tiled = False
    _is_elementwise = False  # a ufunc, which takes arrays item by item
    _is_plain = False  # it has no decorator
    _is_trusted = False  # cubepy's own, at the top of a module: its text needs no checking
    _reported_at: Location | None = None  # what errors name, in place of its own lines
    _rule: CubeFunction | None = None
    _values_at: int | None = None  # of a decomposition: which result has values that may repeat

    def __init__(self, function: Any) -> None:
        plain = inspect.unwrap(function)
        if not isinstance(plain, FunctionType):
            raise CompileError(f"@cube needs a Python function, not {function!r}")
        functools.update_wrapper(self, function)
        self._function = plain
        self._sources = source_candidates(plain)
        self._annotation_scope = annotation_scope(plain)

    @property
    def _location(self) -> Location:
        code = self._function.__code__
        return Location(code.co_filename, code.co_firstlineno, code.co_name)

    def vjp(self, rule: Rule) -> Rule:
        """Gives the function a hand-written derivative, which takes the place of its body's.

        `rule(cotangent, *args)` is kernel code. It returns a cotangent for each argument.
        """
        self._rule = rule if isinstance(rule, CubeFunction) else CubeFunction(rule)
        return rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise CubeError(f"{self.__name__} is a @cube function: only a kernel can call it")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __copy__(self) -> Self:
        """As for a plain function."""
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<@cube {self.__qualname__}>"


def bare_copy(function: FunctionType) -> CubeFunction:
    """The function as kernel code, without its annotations or what `functools.wraps` gave it."""
    bare = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    bare.__kwdefaults__ = function.__kwdefaults__
    return CubeFunction(bare)


bare_wrapper = functools.lru_cache(maxsize=256)(bare_copy)  # for a decorator's wrapper


def annotation_scope(owner: Any) -> dict[str, Any]:
    """The enclosing functions' locals that string annotations name. No closure keeps them alive."""
    try:
        texts = [text for text in inspect.get_annotations(owner).values() if isinstance(text, str)]
    except NameError:
        return {}
    wanted = set(re.findall(r"\w+", " ".join(texts)))
    enclosing = owner.__qualname__.split(".")[:-1]
    scope = {param.__name__: param for param in getattr(owner, "__type_params__", ())}
    frame = sys._getframe(1) if wanted and enclosing else None
    while frame is not None:
        if frame.f_code.co_name in enclosing:
            scope = {k: v for k, v in frame.f_locals.items() if k in wanted} | scope
        frame = frame.f_back
    return scope
