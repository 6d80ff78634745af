"""The `cubepy` command."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import cubepy
from cubepy import dumping, scripts
from cubepy.errors import CubeError
from cubepy.runtime.devices import Finding, survey

_FILE = click.Path(path_type=Path)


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


def _definitions(
    ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    for name, equals, value in pairs:
        if not (name.strip() and value.strip()):
            raise click.BadParameter(f"write NAME=VALUE, not {name + equals + value!r}")
    return {name.strip(): value.strip() for name, _, value in pairs}


def _dim(ctx: click.Context, option: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(map(int, text.replace("x", ",").split(",")))
    except ValueError:
        raise click.BadParameter("write one to three numbers, as in 64 or 16,16") from None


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
        click.option(
            "--cube-dim", callback=_dim, metavar="X[,Y[,Z]]", help="Units in a cube.  [default: 64]"
        ),
        click.option(
            "-D",
            "definitions",
            multiple=True,
            callback=_definitions,
            metavar="NAME=VALUE",
            help="A comptime value, type or rank: n=256, F=f16, t.ndim=2.",
        ),
        click.argument("kernel", required=False),
        click.argument("file", type=_FILE),
    ):
        command = option(command)
    return command


def _dump(form: str, output: str | None, **selection: Any) -> None:
    dumps = dumping.dump(form, dumping.Selection(**selection))
    if output is None:
        click.echo(dumping.as_text(form, dumps), nl=False)
    else:
        for path in dumping.write(form, dumps, output):
            click.echo(f"wrote {path}", err=True)


@main.command("dump-spirv")
@_dump_options
def dump_spirv(**options: Any) -> None:
    """Print the SPIR-V of a file's kernels, or write it with manifests."""
    _dump("spirv", **options)


@main.command("dump-ptx")
@_dump_options
@click.option("--arch", metavar="sm_NN", help="The GPU's architecture.  [default: sm_75]")
def dump_ptx(**options: Any) -> None:
    """Print the PTX of a file's kernels, or write it with manifests."""
    _dump("ptx", **options)


@main.command("dump-ir")
@_dump_options
def dump_ir(**options: Any) -> None:
    """Print the IR of a file's kernels."""
    _dump("ir", **options)


@main.command()
@click.argument("file", type=_FILE)
@click.argument("kernel", required=False)
@click.option("--device", metavar="NAME", help="The default client: cuda, wgpu or cpu.")
def explain(file: Path, kernel: str | None, device: str | None) -> None:
    """Run a script, and say which rewrites fired for each kernel that it launched."""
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


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("file", type=_FILE)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("--device", metavar="NAME", help="The default client: cuda, wgpu, cpu or debug.")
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
        scripts.run_script(file, arguments)
        return
    trace = trace or Path(f"{file.stem}.trace.json")
    if not (path := trace.absolute()).parent.is_dir():  # the script may change the directory
        raise CubeError(f"cannot write {trace}: there is no folder {trace.parent}")
    try:
        with cubepy.profile() as recorded:
            scripts.run_script(file, arguments)
    finally:
        sys.stdout.flush()
        click.echo(recorded.table(), err=True)
        if recorded.kernels:
            recorded.save_trace(path)
            click.echo(f"wrote {trace}: open it at https://ui.perfetto.dev", err=True)
