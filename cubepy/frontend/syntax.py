"""A function's syntax tree, and the names that it binds."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import NamedTuple

from cubepy.frontend.matching import FunctionNode, find_definition
from cubepy.lang.function import CubeFunction

__all__ = ["FunctionNode", "Syntax", "assigned_names", "local_names", "syntax_of"]

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Syntax(NamedTuple):
    node: FunctionNode
    lines: list[str]


def syntax_of(function: CubeFunction) -> Syntax:
    found: Syntax | None = function.__dict__.get("_syntax")
    if found is None:
        found = function.__dict__["_syntax"] = Syntax(*find_definition(function))
    return found


def assigned_names(nodes: Sequence[ast.AST]) -> list[str]:
    """The names that these statements bind in their own scope, in order."""
    names: dict[str, None] = {}
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                names[node.id] = None
        elif isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, _COMPREHENSIONS):
            pending += [inner for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr)]
        elif not isinstance(node, ast.Lambda):
            if isinstance(node, ast.MatchAs) and node.name:
                names[node.name] = None
            pending += reversed(list(ast.iter_child_nodes(node)))
    return list(names)


@functools.lru_cache(maxsize=1024)
def local_names(node: FunctionNode) -> frozenset[str]:
    body = node.body if isinstance(node.body, list) else [node.body]
    parameters = [inner.arg for inner in ast.walk(node.args) if isinstance(inner, ast.arg)]
    outer = [name for line in body if isinstance(line, ast.Nonlocal) for name in line.names]
    return frozenset(parameters + assigned_names(body)).difference(outer)
