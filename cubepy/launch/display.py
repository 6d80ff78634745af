"""What a notebook shows for a kernel: its source, IR, SPIR-V and PTX, side by side."""

from __future__ import annotations

import dataclasses
import html
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cubepy.compiler import Request, driver
from cubepy.errors import CubeError
from cubepy.frontend.syntax import syntax_of
from cubepy.ir.printer import print_function
from cubepy.lang.function import CubeFunction
from cubepy.launch import export

if TYPE_CHECKING:
    from cubepy.kernel import Kernel

_MOST_LINES = 2000
_PANE = (
    '<div style="flex:1 1 0;min-width:16em"><b>{title}</b>'
    '<pre style="max-height:32em;overflow:auto;white-space:pre;margin:0;padding:.5em;'
    'font-size:85%;border:1px solid #8884">{text}</pre></div>'
)


def helper_html(helper: CubeFunction) -> str:
    return _side_by_side(repr(helper), {"Source": lambda: _source(helper)})


def kernel_html(kernel: Kernel) -> str:
    """The code is what the command line would dump, for the values of the last compilation."""
    panes: dict[str, Callable[[], str]] = {"Source": lambda: _source(kernel)}
    try:
        last = kernel._dispatcher.last_request
    except CubeError as error:
        return _side_by_side(kernel.__name__, panes | {"Error": error.__str__})
    values: dict[str, Any] = export.values_of(last) if last else {}
    if missing := export.missing_values(kernel, values):
        needs = f"{kernel.__name__}: its code depends on {', '.join(missing)}, so launch it first"
        return _side_by_side(needs, panes)
    dim = last.grid.dim if last else (64, 1, 1)
    checked = last.checked if last else not kernel._allows_unchecked
    options = dataclasses.replace(kernel._options, print_ir=False)

    def request(target: str) -> Request:
        chosen = export.export_target(target, None)
        return export.export_request(kernel, options, chosen, values, dim, checked, False)

    panes["IR"] = lambda: print_function(driver.optimized(request("ptx")))
    panes["SPIR-V"] = lambda: export.export(request("spirv")).text
    panes["PTX"] = lambda: export.export(request("ptx")).text
    facts = [f"{name}={value!r}" for name, value in values.items()]
    facts += [f"dim {dim}"] * (not kernel._is_tiled) + ["checked" if checked else "unchecked"]
    return _side_by_side(f"{kernel.__name__}, as written: {', '.join(facts)}", panes)


def _source(function: CubeFunction) -> str:
    node, lines = syntax_of(function)
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    return textwrap.dedent("\n".join(lines[first - 1 : node.end_lineno])).lstrip("\n")


def _side_by_side(caption: str, panes: dict[str, Callable[[], str]]) -> str:
    shown = [_PANE.format(title=k, text=html.escape(_text(make))) for k, make in panes.items()]
    return (
        f"<div><code>{html.escape(caption)}</code>"
        f'<div style="display:flex;gap:.5em;overflow-x:auto">{"".join(shown)}</div></div>'
    )


def _text(make: Callable[[], str]) -> str:
    """A pane's text, or its error, so that a target that refuses the kernel hides no other."""
    try:
        lines = make().splitlines()
    except CubeError as error:
        return f"{type(error).__name__}: {error}"
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"... {len(lines) - _MOST_LINES} more lines"]
    return "\n".join(lines)
