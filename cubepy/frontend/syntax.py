"""A function's syntax tree, and the names that it binds."""

from __future__ import annotations

import ast
import functools
import weakref
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from cubepy.frontend.source_matching import FunctionNode, find_definition
from cubepy.lang.function import CubeFunction

__all__ = [
    "FunctionNode",
    "Syntax",
    "assigned_names",
    "local_names",
    "supply",
    "syntax_of",
    "yields",
]

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Syntax(NamedTuple):
    node: FunctionNode
    lines: list[str]  # of the text that the node's positions refer to


# The trees of unpickled functions, whose source is in another process, by the id of their code.
_supplied: dict[int, Syntax] = {}


def supply(code: CodeType, syntax: Syntax) -> None:
    """Makes `syntax_of` give this tree for the code, for as long as the code lives."""
    _supplied[id(code)] = syntax
    weakref.finalize(code, _supplied.pop, id(code), None)


def syntax_of(function: CubeFunction) -> Syntax:
    found: Syntax | None = function.__dict__.get("_syntax")
    if found is None:
        found = _supplied.get(id(function._function.__code__)) or Syntax(*find_definition(function))
        function.__dict__["_syntax"] = found
    return found


def assigned_names(nodes: Sequence[ast.AST]) -> list[str]:
    """The names that these statements bind in their own scope, in order."""
    names: dict[str, None] = {}
    for node in nodes:
        if (own := vars(node).get("_assigned")) is None:  # nested loops ask again and again
            own = vars(node)["_assigned"] = {}
            _collect(node, own)
        names |= own
    return list(names)


def _collect(root: ast.AST, names: dict[str, None]) -> None:
    pending: list[Any] = [root]
    while pending:
        kind = type(node := pending.pop())
        if kind is ast.Name:
            if type(node.ctx) is not ast.Load:
                names[node.id] = None
        elif kind is list:
            pending += node[::-1]
        elif kind is ast.FunctionDef:
            names[node.name] = None
        elif kind in _COMPREHENSIONS:
            pending += [inner for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr)]
        elif node is not root and isinstance(node, ast.stmt):
            names |= dict.fromkeys(assigned_names([node]))
        elif kind is not ast.Lambda and kind is not ast.Constant and isinstance(node, ast.AST):
            if kind in (ast.MatchAs, ast.MatchStar) and (name := vars(node)["name"]):
                names[name] = None
            pending += [getattr(node, field, None) for field in node._fields[::-1]]


@functools.lru_cache(maxsize=1024)
def local_names(node: FunctionNode) -> frozenset[str]:
    """The function's parameters and local variables."""
    body = node.body if isinstance(node.body, list) else [node.body]
    parameters = [inner.arg for inner in ast.walk(node.args) if isinstance(inner, ast.arg)]
    outer = [name for line in body if isinstance(line, ast.Nonlocal) for name in line.names]
    return frozenset(parameters + assigned_names(body)).difference(outer)


@functools.lru_cache(maxsize=1024)
def yields(node: ast.AST) -> bool:
    """Whether a function or loop has a `yield`, other than in a function within it."""
    pending = list(ast.iter_child_nodes(node))
    for inner in pending:
        if isinstance(inner, ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(inner, FunctionNode):
            pending += ast.iter_child_nodes(inner)
    return False
