"""Strings. Only an f-string can hold run-time numbers, and only `print` and `assert` show one."""

from __future__ import annotations

import ast
from typing import Any

from cubepy.frontend.core import hints
from cubepy.frontend.core.context import Context
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import FString
from cubepy.frontend.objects.comptime import ComptimeHandlers


@handles(FString)
class FStringHandlers(Handlers):
    def binary(self, ctx: Context, op: ast.operator, a: Any, b: Any, in_place: bool) -> Any:
        if not (isinstance(op, ast.Add) and all(isinstance(x, str | FString) for x in (a, b))):
            return NotImplemented
        return FString([p for x in (a, b) for p in (x.parts if isinstance(x, FString) else [x])])

    def format(self, ctx: Context, text: FString, spec: str, conversion: str) -> list[Any]:
        return super().format(ctx, text, spec, conversion) if spec else text.parts

    def python_class(self, text: FString) -> Any:
        return str


@handles(str)
class StringHandlers(ComptimeHandlers):
    def operator_hint(self, op: ast.operator | ast.cmpop, a: Any, b: Any) -> str:
        return hints.F_STRING if isinstance(op, ast.operator) and isinstance(a, str) else ""
