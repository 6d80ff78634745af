"""Finds the code to inline for a decorated function. Wrappers are compiled along with it."""

from __future__ import annotations

import ast
import collections
import functools
from types import FunctionType
from typing import Any

from cubepy.frontend import syntax
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.values import is_named_tuple
from cubepy.lang.function import CubeFunction, bare_wrapper

_CACHE = type(functools.cache(len))  # such a wrapper changes no result, so it is skipped
_MOST_WRAPPERS = 64
_MADE = "__create_fn__"  # `dataclass` wrote the function, which has no source
_NEVER_INLINED = frozenset(["cubepy", "numpy", "random", "secrets", "uuid", "enum", "dataclasses"])


@functools.lru_cache(maxsize=1024)
def as_kernel_code(function: Any) -> CubeFunction:
    """Lets kernels call a function that has no `@cube`: one of a prelude, or a method."""
    return function if isinstance(function, CubeFunction) else CubeFunction(function)


def own_method(cls: Any, function: Any) -> CubeFunction | None:
    """A function that the user gave a named tuple's class, as kernel code."""
    is_own = isinstance(function, FunctionType) and function.__globals__ is not vars(collections)
    is_own |= isinstance(function, CubeFunction)
    return as_kernel_code(function) if is_own and is_named_tuple(cls) else None


def plain_function(function: Any) -> FunctionType | None:
    """The Python function that a call runs, if it has no `@cube` and kernels may inline it."""
    if isinstance(function, _CACHE):
        function = function.__wrapped__
    if not isinstance(function, FunctionType) or function.__code__.co_qualname.startswith(_MADE):
        return None
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return None if package in _NEVER_INLINED else function


def compiled_form(ctx: Context, function: Any) -> CubeFunction | None:
    """What to inline for a call of `function`, or None if it is not kernel code."""
    if found := ctx.decorated.get(id(function)):
        compiled: CubeFunction = found[1]
        return compiled
    if not isinstance(function, CubeFunction | FunctionType | _CACHE):
        return None
    chain: list[Any] = [function]
    while len(chain) < _MOST_WRAPPERS and "__wrapped__" in getattr(chain[-1], "__dict__", ()):
        chain.append(chain[-1].__wrapped__)
    innermost = next((link for link in chain if isinstance(link, CubeFunction)), None)
    if innermost is None or (function is innermost and len(chain) <= 2):
        return innermost
    compiled = innermost
    for link, inner in zip(chain[::-1], [None, *chain[:0:-1]], strict=True):
        if inner is not None and not isinstance(link, CubeFunction | _CACHE):
            if not isinstance(link, FunctionType):
                raise ctx.error(
                    f"`{innermost.__name__}` is wrapped in a {type(link).__name__}, "
                    "which cannot be compiled",
                    "a decorator of kernel code must return a Python function",
                )
            compiled = compiled if _only_forwards(link, inner) else bare_wrapper(link)
        ctx.decorated[id(link)] = (link, compiled)
    return compiled


def _only_forwards(wrapper: FunctionType, inner: Any) -> bool:
    """Whether all it does is `return inner(*args, **kwargs)`."""
    node = syntax.syntax_of(bare_wrapper(wrapper)).node
    args, names, cells = node.args, wrapper.__code__.co_freevars, wrapper.__closure__ or ()
    if args.args or args.posonlyargs or args.kwonlyargs or not (args.vararg and args.kwarg):
        return False
    if isinstance(node, ast.Lambda) or len(cells) != 1 or cells[0].cell_contents is not inner:
        return False
    forwarding = f"return {names[0]}(*{args.vararg.arg}, **{args.kwarg.arg})"
    return [ast.unparse(statement) for statement in node.body] == [forwarding]
