"""A function's syntax tree, taken only from text that compiles to the code that Python holds."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from cubepy.errors import CompileError
from cubepy.lang.function import CubeFunction

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

# These differ with what else the module holds, and say nothing that the others do not.
_PLUMBING = frozenset(["PUSH_NULL", "EXTENDED_ARG", "NOP", "RESUME", "COPY_FREE_VARS"])


class Syntax(NamedTuple):
    node: FunctionNode
    lines: list[str]


def syntax_of(function: CubeFunction) -> Syntax:
    found: Syntax | None = function.__dict__.get("_syntax")
    if found is None:
        found = function.__dict__["_syntax"] = _find(function)
    return found


def _find(function: CubeFunction) -> Syntax:
    code = function._function.__code__
    for text in function._sources:
        module = _parse(text, code.co_flags & __future__.annotations.compiler_flag)
        key = (code.co_name, code.co_firstlineno)
        # Lambdas can share a line; then text and code list them in the same order.
        for node, compiled in zip(
            module.nodes.get(key, ()), module.codes.get(key, ()), strict=False
        ):
            if _same_code(code, compiled):
                return Syntax(node, module.lines)
    if function._sources:
        raise CompileError(
            f"the source of `{code.co_name}` no longer matches the function that Python loaded",
            function._location,
            "the file was edited after it was imported: reload the module, or restart",
        )
    raise CompileError(
        f"cannot find the source of `{code.co_name}`",
        function._location,
        "define it in a file or a notebook cell",
    )


class _Module(NamedTuple):
    lines: list[str]
    nodes: dict[tuple[str, int], list[FunctionNode]]
    codes: dict[tuple[str, int], list[CodeType]]


@functools.lru_cache(maxsize=32)
def _parse(text: str, flags: int) -> _Module:
    module = _Module(text.split("\n"), {}, {})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it loaded the file
            tree = ast.parse(text)
            pending = [compile(tree, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)]
    except (SyntaxError, ValueError):
        return module
    for code in pending:
        module.codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
        pending += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    has_lambdas = any(name == "<lambda>" for name, _ in module.codes)
    for node in ast.walk(tree) if has_lambdas else _statements(tree):
        if isinstance(node, FunctionNode):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            module.nodes.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return module


def _statements(tree: ast.AST) -> list[ast.AST]:
    found = [tree]
    for node in found:
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            found += getattr(node, field, ())
    return found


def _same_code(loaded: CodeType, compiled: CodeType) -> bool:
    if loaded.co_code == compiled.co_code and loaded == compiled:
        return True
    rewritten = any(name.startswith("@py") for name in _names(loaded))  # pytest's asserts
    return rewritten or list(_meaning(loaded)) == list(_meaning(compiled))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names + code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _meaning(code: CodeType) -> Iterator[Any]:
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    kept = [step for step in dis.get_instructions(code) if step.opname not in _PLUMBING]
    for step in kept:
        if isinstance(step.argval, CodeType):
            yield from _meaning(step.argval)
        elif step.opcode in dis.hasjrel:
            yield step.opname, sum(other.offset < step.argval for other in kept)
        else:
            yield step.opname.replace("METHOD", "ATTR"), repr(step.argval)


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
