"""The arguments and options that several commands share, with their parsing and completion."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from cubepy.cli.selection import Selection
from cubepy.runtime.devices import KINDS

_MOST_COMBINATIONS = 1024
# Splits "n=256, F=f16" before each NAME=, but not within a call such as "f=partial(g, k=2)".
_BEFORE_A_NAME = re.compile(r"[\s,]+(?=[\w.]+=(?!=)[^)]*(?:\(|$))")


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name.strip() and value.strip()):
        raise click.BadParameter(f"write NAME=VALUE, not {text!r}")
    return name.strip(), value.strip()


def _definitions(ctx: click.Context, _: Any, texts: tuple[str, ...]) -> list[dict[str, str]]:
    """Every combination, where a name is given more than once."""
    values: dict[str, list[str]] = {}
    for name, value in map(_pair, texts):
        values.setdefault(name, []).append(value)
    if math.prod(map(len, values.values())) > _MOST_COMBINATIONS:
        raise click.BadParameter(f"these are over the limit of {_MOST_COMBINATIONS} combinations")
    return [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]


def _specs(ctx: click.Context, _: Any, texts: tuple[str, ...]) -> list[dict[str, str]]:
    return [dict(map(_pair, _BEFORE_A_NAME.split(text.strip()))) for text in texts] or [{}]


def _dims(ctx: click.Context, _: Any, texts: tuple[str, ...]) -> list[tuple[int, ...]]:
    try:
        return [tuple(map(int, text.replace("x", ",").split(","))) for text in texts]
    except ValueError:
        raise click.BadParameter("write one to three numbers, as in 64 or 16,16") from None


def completer_of(
    names: Iterable[str],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    return lambda ctx, option, typed: [name for name in names if name.startswith(typed)]


def _kernel_names(ctx: click.Context, option: click.Parameter, typed: str) -> list[str]:
    """Completions, found by parsing the file: pressing Tab must not run it."""
    try:
        tree = ast.parse(Path(ctx.params["file"]).read_bytes())
    except (OSError, SyntaxError, TypeError, ValueError):
        return []
    return [
        node.name
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name.startswith(typed)
        if re.search(r"launch|kernel", " ".join(map(ast.unparse, node.decorator_list)))
    ]


file_argument = click.argument("file", type=click.Path(allow_dash=True, path_type=Path))
kernel_argument = click.argument("kernel", required=False, shell_complete=_kernel_names)
device_option = click.option(
    "--device",
    metavar="NAME",
    shell_complete=completer_of(KINDS),
    help="The default client: cuda, vulkan, wgpu, cpu or debug.",
)


def selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that pick kernels and their values, and passes on a `Selection`."""

    @functools.wraps(command)
    def selected(
        file: Path,
        kernel: str | None,
        definitions: list[dict[str, str]],
        specs: list[dict[str, str]],
        cube_dim: list[tuple[int, ...]],
        forall: bool,
        launched: bool,
        **rest: Any,
    ) -> None:
        each = [shared | spec for spec in specs for shared in definitions]
        command(Selection(file, kernel, each, cube_dim, forall, launched), **rest)

    decorated: Callable[..., None] = selected
    for option in (
        click.option("--launched", is_flag=True, help="Run the file, and take what it launches."),
        click.option("--forall", is_flag=True, help="For launches of an exact number of units."),
        click.option(
            "--cube-dim",
            multiple=True,
            callback=_dims,
            metavar="X[,Y[,Z]]",
            help="Units in a cube; it may be repeated.  [default: 64]",
        ),
        click.option(
            "--spec",
            "specs",
            multiple=True,
            callback=_specs,
            metavar="'NAME=VALUE ...'",
            help="The values of one specialisation; repeat it for a list.",
        ),
        click.option(
            "-D",
            "definitions",
            multiple=True,
            callback=_definitions,
            metavar="NAME=VALUE",
            help="A comptime value, type or rank: n=256, F=f16, t.ndim=2. "
            "Repeat a name for every combination.",
        ),
        kernel_argument,
        file_argument,
    ):
        decorated = option(decorated)
    return decorated


def dump_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "-o", "--output", type=click.Path(), help="A file, or a folder for each kernel's."
        ),
        click.option(
            "--rewrite", is_flag=True, help="Dump what cubepy would run on large, aligned tensors."
        ),
        click.option(
            "--checked/--unchecked",
            default=None,
            help="By default, unchecked where the kernel allows.",
        ),
    ):
        command = option(command)
    return selection_options(command)
