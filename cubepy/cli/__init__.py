"""The `cubepy` command."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import click
from click import shell_completion

import cubepy
from cubepy.cli import dumping, exporting, scripts
from cubepy.cli.selection import Selection
from cubepy.codegen.manifest import SUFFIXES
from cubepy.codegen.targets import DEFAULT_ARCH, PTX_ARCHS
from cubepy.errors import CubeError
from cubepy.launch.export import cpu_archs
from cubepy.runtime.devices import KINDS, Finding, opened, survey

_FILE = click.Path(path_type=Path)
_MOST_COMBINATIONS = 1024
_BEFORE_A_NAME = re.compile(r"[\s,]+(?=[\w.]+=(?!=)[^)]*(?:\(|$))")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """A user's mistake ends with a message and no traceback."""
        try:
            return super().invoke(ctx)
        except CubeError as error:
            click.echo(f"{type(error).__name__}: {error}", err=True)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            click.echo(f"Error: {error}", err=True)
        ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(cubepy.__version__, prog_name="cubepy")
def main() -> None:
    """Compile, inspect and run cubepy kernels."""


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


def _among(names: Iterable[str]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    return lambda ctx, option, typed: [name for name in names if name.startswith(typed)]


def _kernel_names(ctx: click.Context, option: click.Parameter, typed: str) -> list[str]:
    """From the file's text: pressing Tab must run none of it."""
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


_kernel_argument = click.argument("kernel", required=False, shell_complete=_kernel_names)
_device_option = click.option(
    "--device",
    metavar="NAME",
    shell_complete=_among(KINDS),
    help="The default client: cuda, wgpu, cpu or debug.",
)


def _selecting(command: Callable[..., None]) -> Callable[..., None]:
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
        _kernel_argument,
        click.argument("file", type=_FILE),
    ):
        decorated = option(decorated)
    return decorated


def _dump_options(command: Callable[..., None]) -> Callable[..., None]:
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
    return _selecting(command)


def _dump(form: str, selection: Selection, output: str | None, **options: Any) -> None:
    dumps = dumping.dump(form, selection, **options)
    if output is None or output == "-":
        click.echo(dumping.as_text(form, dumps), nl=False)
    else:
        for path in dumping.write(form, dumps, output):
            click.echo(f"wrote {path}", err=True)


@main.command("dump-spirv")
@_dump_options
def dump_spirv(selection: Selection, **options: Any) -> None:
    """Print or write the SPIR-V of a file's kernels."""
    _dump("spirv", selection, **options)


@main.command("dump-ptx")
@_dump_options
@click.option(
    "--arch",
    metavar="sm_NN",
    shell_complete=_among(PTX_ARCHS),
    help=f"The GPU's architecture.  [default: {DEFAULT_ARCH}]",
)
def dump_ptx(selection: Selection, **options: Any) -> None:
    """Print or write the PTX of a file's kernels."""
    _dump("ptx", selection, **options)


@main.command("dump-ir")
@_dump_options
def dump_ir(selection: Selection, **options: Any) -> None:
    """Print the IR of a file's kernels."""
    _dump("ir", selection, **options)


@main.command()
@_selecting
@click.option(
    "-o",
    "--output",
    "folder",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write.",
)
@click.option(
    "--target",
    "targets",
    multiple=True,
    type=click.Choice(list(SUFFIXES)),
    help="It may be repeated.  [default: all]",
)
@click.option(
    "--arch",
    "archs",
    multiple=True,
    metavar="NAME",
    shell_complete=_among([*PTX_ARCHS, *cpu_archs()]),
    help=f"sm_NN, or a CPU's: {', '.join(cpu_archs())}. It may be repeated.  "
    f"[default: {DEFAULT_ARCH}, and this CPU's level]",
)
@click.option(
    "--checked/--unchecked", default=None, help="By default, both where the kernel allows."
)
@click.option(
    "--rewrite/--no-rewrite",
    default=True,
    help="Add faster modules for aligned, contiguous tensors.  [default: yes]",
)
def export(selection: Selection, **options: Any) -> None:
    """Compile kernels ahead of time, for cubepy.load or another host."""
    for line in exporting.export_file(selection, **options):
        click.echo(line, err=True)


@main.command()
def schema() -> None:
    """Print the JSON Schema of a manifest."""
    click.echo(
        resources.files("cubepy.codegen").joinpath("manifest.schema.json").read_text(), nl=False
    )


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that makes a shell complete this command.

    In ~/.bashrc: eval "$(cubepy completion bash)"
    """
    completer = shell_completion.get_completion_class(shell)
    assert completer
    click.echo(completer(main, {}, "cubepy", "_CUBEPY_COMPLETE").source())


@main.command()
@click.argument("file", type=_FILE)
@_kernel_argument
@_device_option
def explain(file: Path, kernel: str | None, device: str | None) -> None:
    """Run a script, and say which rewrites its launches got."""
    _choose_device(device)
    click.echo("\n\n".join(dumping.explain(file, kernel)))


def _choose_device(name: str | None) -> None:
    if name is not None:
        cubepy.client(name)
        os.environ["CUBEPY_DEVICE"] = name


def _described(finding: Finding) -> dict[str, Any]:
    if finding.client is None:
        return {"name": finding.name, "available": False, "problem": finding.problem}
    properties = dataclasses.asdict(finding.client.properties)
    plain = {k: sorted(v) if isinstance(v, frozenset) else v for k, v in properties.items()}
    return {
        "name": finding.name,
        "available": True,
        "default": _is_default(finding),
        "properties": plain,
    }


def _is_default(finding: Finding) -> bool:
    try:
        return finding.client is cubepy.client()
    except CubeError:
        return False


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every property.")
def devices(as_json: bool) -> None:
    """List the devices, and say why any kind is missing."""
    findings = survey()
    try:
        cubepy.client()
    except CubeError as error:
        click.echo(f"the default device is missing: {error}", err=True)
    if as_json:
        click.echo(json.dumps([_described(finding) for finding in findings], indent=2))
        return
    for finding in findings:
        about = finding.client.properties.name if finding.client else f"missing: {finding.problem}"
        click.echo(f"{finding.name:8} {about}{' (default)' * _is_default(finding)}")


@main.group()
def cache() -> None:
    """The compile cache on disk."""


@cache.command()
def info() -> None:
    """Say where the cache is, and how full."""
    found = cubepy.cache.info()
    limit = f"{found.limit / 2**20:g} MiB" if found.limit else "0 (the cache is off)"
    click.echo(f"directory: {found.directory}\nentries: {found.entries}")
    click.echo(f"size: {found.bytes / 2**20:.1f} MiB\nlimit: {limit}")


@cache.command()
def clear() -> None:
    """Remove every entry."""
    cubepy.cache.clear()


def _run_to_the_end(file: Path, arguments: tuple[str, ...]) -> None:
    """A fault that the script never waited for is a failure too."""
    try:
        scripts.run_script(file, arguments)
    except SystemExit as stop:
        if stop.code:
            raise
    if not all([client._report_at_exit() for client in opened()]):
        sys.exit(1)


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("file", type=_FILE)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@_device_option
@click.option("--profile", is_flag=True, help="Print a table of kernels, and write a trace.")
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Where the trace goes; it implies --profile.  [default: NAME.trace.json]",
)
def run(
    file: Path, arguments: tuple[str, ...], device: str | None, profile: bool, trace: Path | None
) -> None:
    """Run a script, with a chosen default device. ARGUMENTS go to the script."""
    _choose_device(device)
    if not (profile or trace):
        _run_to_the_end(file, arguments)
        return
    trace = trace or Path(f"{file.stem}.trace.json")
    if not (path := trace.absolute()).parent.is_dir():  # the script may change the directory
        raise CubeError(f"cannot write {trace}: there is no folder {trace.parent}")
    try:
        with cubepy.profile() as recorded:
            _run_to_the_end(file, arguments)
    finally:
        sys.stdout.flush()
        click.echo(recorded.table(), err=True)
        if recorded.kernels:
            recorded.save_trace(path)
            click.echo(f"wrote {trace}: open it at https://ui.perfetto.dev", err=True)
