"""Finds a function's syntax tree in the candidate texts that `lang/source.py` collected.

A definition is accepted only if it compiles to the bytecode that Python holds for the function. So
a file that was edited after its import, or a wrong guess at the text, is never compiled instead.
"""

from __future__ import annotations
import __future__

import ast
import bisect
import copy
import dis
import functools
import importlib.util
import inspect
import itertools
import os
import re
import sys
import textwrap
import tokenize
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from cubepy.errors import CompileError
from cubepy.lang.function import CubeFunction
from cubepy.lang.source import Source, nested_code

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# Whether Python emits these depends on the code around the function, not on what it computes.
_IGNORED_OPCODES = frozenset(["PUSH_NULL", "EXTENDED_ARG", "NOP", "RESUME", "COPY_FREE_VARS"])
_POSTPONED = __future__.annotations.compiler_flag
_MOST_REPAIRS = 300


def find_definition(function: CubeFunction) -> tuple[FunctionNode, list[str]]:
    """The function's tree, and the lines that its positions refer to."""
    code, unconfirmed = function._function.__code__, None
    if function._is_trusted and function._sources:
        return _library_definition(function._sources[0].text, code)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it loaded the text
        for source in function._sources:
            for module in filter(None, map(_parse, _texts(source, code))):
                for node in _candidates(module, code, source.whole):
                    if not _compiles_to(node, module, function._function):
                        continue
                    # A local's annotation leaves no trace in bytecode, so it cannot be confirmed.
                    annotated = (n for n in ast.walk(node) if isinstance(n, ast.AnnAssign))
                    if source.certain or (unconfirmed := next(annotated, None)) is None:
                        return node, module.lines
    message, hint = _failure(code, bool(function._sources))
    if unconfirmed:
        hint += "; or write its annotated locals with casts, as in `total = f32(0)`"
    raise CompileError(message, function._location, hint)


def _library_definition(text: str | bytes, code: CodeType) -> tuple[FunctionNode, list[str]]:
    """Parses only the lines of one of cubepy's own functions, and trusts them.

    Parsing and checking their whole modules would be a tenth of a first compilation.
    """
    lines, first = _lines(text), code.co_firstlineno - 1
    end = max(line or 0 for _, _, line in code.co_lines())
    while lines[end].startswith(" "):
        end += 1
    (node,) = ast.parse("\n" * first + "\n".join(lines[first:end])).body
    assert isinstance(node, ast.FunctionDef) and node.name == code.co_name
    return node, lines


@functools.lru_cache(maxsize=32)
def _lines(text: str | bytes) -> list[str]:
    return (text if isinstance(text, str) else importlib.util.decode_source(text)).split("\n")


def _failure(code: CodeType, had_text: bool) -> tuple[str, str]:
    """The message and hint for a function whose source was not found."""
    name, file = code.co_name, code.co_filename
    if had_text and (os.path.exists(file) or ".zip" in file):
        return (
            f"the source of `{name}` no longer matches the function that Python loaded",
            "if the file was edited after it was imported, reload the module or restart; if not, "
            "delete its __pycache__, and exempt it from import hooks that rewrite code",
        )
    if file.endswith(".py"):
        hint = "kernels are compiled from their text, so keep the .py file, and not only its .pyc"
    elif file.startswith("<stdin>") and hasattr(sys, "ps1"):
        hint = "this prompt keeps no history: use IPython or Python 3.13, or define it in a file"
    elif file.startswith("<stdin>"):
        hint = "Python keeps no copy of a piped script: pipe it to `cubepy run -`, or use a file"
    else:
        hint = (
            "define it in a file, or pass exec() a variable that holds the text, as in "
            "`exec(source, names)`, and apply @cube within that text"
        )
    return f"cannot find the source of `{name}`", hint


def _texts(source: Source, code: CodeType) -> Iterator[str]:
    """Texts to parse: the whole source, or each block in it that defines a function so named."""
    text = source.text
    if isinstance(text, bytes):
        try:
            text = importlib.util.decode_source(text)
        except (SyntaxError, ValueError, LookupError):
            return
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if source.whole:
        yield text
        return
    lines = [line + "\n" for line in text.split("\n")]
    is_lambda = code.co_name == "<lambda>"
    opening = re.compile(r".*\blambda\b" if is_lambda else rf"\s*def\s+{re.escape(code.co_name)}\b")
    for start in reversed([n for n, line in enumerate(lines) if opening.match(line)]):
        try:
            block = [lines[start]] if is_lambda else inspect.getblock(lines[start:])
        except (SyntaxError, tokenize.TokenError):
            continue
        above = (line.lstrip().startswith("@") for line in reversed(lines[:start]))
        before = code.co_firstlineno - 1 + len(list(itertools.takewhile(bool, above)))
        last = max(end or 0 for _, end, _, _ in code.co_positions())
        for repaired in _with_repeated_lines(block, last - before - len(block)):
            yield "\n" * before + textwrap.dedent("".join(repaired))


def _with_repeated_lines(block: list[str], missing: int) -> Iterator[list[str]]:
    """The block, and then guesses at its `missing` lines.

    The prompt's history omits a line that equals the one before, so some lines may need repeating.
    """
    yield block
    choices = itertools.chain.from_iterable(
        itertools.combinations_with_replacement(range(1, len(block)), count)
        for count in range(1, missing + 1)
    )
    for repeated in itertools.islice(choices, _MOST_REPAIRS):
        yield [block[n] for n in sorted([*range(len(block)), *repeated])]


class _Module(NamedTuple):
    lines: list[str]
    tree: ast.Module
    functions: dict[str, list[FunctionNode]]


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> _Module | None:
    try:
        module = _Module(text.split("\n"), ast.parse(text), {})
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    statements: list[ast.AST] = [module.tree]
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            module.functions.setdefault(node.name, []).append(node)
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            statements += getattr(node, field, ())
    return module


def _candidates(module: _Module, code: CodeType, whole: bool) -> list[FunctionNode]:
    if code.co_name == "<lambda>" and code.co_name not in module.functions:
        lambdas = (node for node in ast.walk(module.tree) if isinstance(node, ast.Lambda))
        module.functions[code.co_name] = list(lambdas)
    return [
        node
        for node in module.functions.get(code.co_name, ())
        if not whole
        or code.co_firstlineno
        == min(n.lineno for n in [node, *getattr(node, "decorator_list", ())])
    ]


def _compiles_to(node: FunctionNode, module: _Module, function: FunctionType) -> bool:
    loaded = function.__code__
    tree = _in_context(node, module, loaded)
    rewriter = sys.modules.get("_pytest.assertion.rewrite")
    if rewriter and any(name.startswith("@py") for name in _names(loaded)):
        config = getattr(function.__globals__.get("__loader__"), "config", None)
        text = "\n".join(module.lines).encode()
        rewriter.rewrite_asserts(tree := copy.deepcopy(tree), text, loaded.co_filename, config)
    try:
        compiled = compile(tree, "", "exec", loaded.co_flags & _POSTPONED, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return False
    # The outermost code of that name is the function; before it come only `_in_context`'s scopes.
    compiled = next(code for code in nested_code(compiled) if code.co_name == loaded.co_name)
    # The code objects are usually equal, which is quick to test, but for the decorators' lines.
    aligned = compiled.replace(
        co_flags=loaded.co_flags,
        co_firstlineno=loaded.co_firstlineno,
        co_linetable=loaded.co_linetable,
    )
    return aligned == loaded or _instructions(loaded) == _instructions(compiled)


def _in_context(node: FunctionNode, module: _Module, code: CodeType) -> ast.Module:
    """A module with only the function, inside stand-ins for its enclosing function and class.

    Those make Python compile its free variables and its `__private` names as it did at first.
    """
    bare: Any = copy.copy(node)
    bare.decorator_list, bare.args = [], copy.copy(node.args)
    bare.args.defaults, bare.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    scopes = code.co_qualname.split(".")
    classes = [a for a, b in itertools.pairwise(scopes) if a.isidentifier() and b != "<locals>"]
    is_lambda = isinstance(node, ast.Lambda)
    declared = "pass" if is_lambda or code.co_name in code.co_freevars else f"global {code.co_name}"
    text = f"def __cubepy_scope__({', '.join(code.co_freevars)}): {declared}"
    tree: Any = ast.parse(f"class {classes[-1]}:\n {text}" if classes else text)
    scope = tree.body[0].body[0] if classes else tree.body[0]
    scope.body.append(ast.copy_location(ast.Expr(bare), bare) if is_lambda else bare)
    if classes and classes[-1] == code.co_name:
        tree.body[0].name = "_" + code.co_name  # leading underscores do not change the mangling
    # Python compiles `math.floor(x)` differently if `math` comes from an import.
    tree.body[:0] = [line for line in module.tree.body if isinstance(line, ast.Import)]
    return tree  # type: ignore[no-any-return]


def _names(code: CodeType) -> list[str]:
    return [name for inner in nested_code(code) for name in inner.co_names + inner.co_varnames]


def _signature(code: CodeType) -> tuple[Any, ...]:
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    counts = code.co_argcount, code.co_kwonlyargcount
    return (
        counts,
        code.co_posonlyargcount,
        stars,
        code.co_varnames[: sum(counts) + stars.bit_count()],
    )


def _constant(value: Any) -> Any:
    if isinstance(value, tuple | frozenset):
        return type(value), type(value)(map(_constant, value))
    return type(value), value if isinstance(value, int | str) else repr(value)


def _instructions(code: CodeType) -> list[Any]:
    """The bytecode in a form that depends on neither line numbers nor the rest of the module."""
    kept = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED_OPCODES]
    offsets = [step.offset for step in kept]
    found: list[Any] = [_signature(code)]
    for step in kept:
        if isinstance(step.argval, CodeType):
            found.append(_instructions(step.argval))
        elif step.opcode in dis.hasjrel:
            found.append((step.opname, bisect.bisect_left(offsets, step.argval)))
        else:
            value = code.co_consts[step.arg or 0] if step.opname == "KW_NAMES" else step.argval
            found.append((step.opname.replace("METHOD", "ATTR"), _constant(value)))
    return found
