"""Describes a device, a kernel and a launch's tensors, for the keys of stored tunings.

Tuning files are shipped, so these must come out the same on any machine and in any later release.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import hashlib
from collections.abc import Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from cubepy.codegen.literals import as_json, canonical
from cubepy.compiler import Options
from cubepy.errors import CompileError
from cubepy.frontend.core.guards import Guards
from cubepy.ir.types import scalar_type
from cubepy.lang.function import CubeFunction
from cubepy.runtime.client import Client
from cubepy.runtime.tensor import Tensor
from cubepy.support.arithmetic import next_power_of_two


def device_name(client: Client) -> str:
    return f"{client.name.partition(':')[0]} {client.properties.name}"


def text_of(function: CubeFunction) -> str:
    """Its source, without the decorators, docstring, comments and layout."""
    from cubepy.frontend.syntax import syntax_of

    node = copy.copy(syntax_of(function).node)
    if isinstance(node, ast.FunctionDef):
        node.decorator_list = []
        node.body = node.body[ast.get_docstring(node) is not None :]
    return ast.unparse(node)


def source_digest(
    kernel: CubeFunction, options: Options, guards: Guards, given: Any, *schedule: str
) -> str:
    """A digest of the kernel, the helpers and globals that it read, and the values `given`."""
    read = sorted({canonical(_described(value)) for value in [*guards.values(), *given]})
    how = options.optimize, options.reassociate, options.fast_math, *schedule
    return hashlib.sha256(canonical([text_of(kernel), how, read]).encode()).hexdigest()[:16]


def _described(value: Any) -> Any:
    value = value.__func__ if isinstance(value, MethodType) else value
    if isinstance(value, ModuleType) or str(getattr(value, "__module__", "")).startswith("cubepy."):
        return as_json(scalar_type(value))
    if isinstance(value, CubeFunction | FunctionType):
        with contextlib.suppress(CompileError):  # plain Python needs no source
            return text_of(value if isinstance(value, CubeFunction) else CubeFunction(value))
    return as_json(value)


def rounded_up(size: int) -> int:
    """The next power of two; 0 stays 0."""
    return size if size <= 1 else next_power_of_two(size)


def form_of(tensor: Tensor[Any], sizes: Sequence[int] | None) -> str:
    """As in `f32[64,64]`, or with no sizes `f32[*,*]`."""
    axes = ",".join("*" * tensor.ndim if sizes is None else map(str, sizes))
    strided = " strided" * (not tensor._layout.unit_stride)
    return f"{scalar_type(tensor.dtype) or tensor.dtype}[{axes}]{strided}"
