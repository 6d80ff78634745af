"""The `cubepy` command and its subcommands: their options, and what they print."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from importlib import resources
from pathlib import Path
from typing import Any

import click
from click import shell_completion

import cubepy
from cubepy.cli.dumping import as_text, dump, explain_launches, write_dumps
from cubepy.cli.exporting import export_file
from cubepy.cli.options import (
    completer_of,
    device_option,
    dump_options,
    file_argument,
    kernel_argument,
    selection_options,
)
from cubepy.cli.scripts import STDIN, run_script
from cubepy.cli.selection import Selection
from cubepy.codegen.manifest import SUFFIXES
from cubepy.codegen.targets import DEFAULT_ARCH, PTX_ARCHS
from cubepy.errors import CubeError
from cubepy.launch.export import cpu_archs
from cubepy.runtime import unreported
from cubepy.runtime.devices import KINDS, Finding, survey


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


def _dump(form: str, selection: Selection, output: str | None, **options: Any) -> None:
    dumps = dump(form, selection, **options)
    if output is None or output == "-":
        click.echo(as_text(form, dumps), nl=False)
    else:
        for path in write_dumps(form, dumps, output):
            click.echo(f"wrote {path}", err=True)


@main.command("dump-spirv")
@dump_options
def dump_spirv(selection: Selection, **options: Any) -> None:
    """Print or write the SPIR-V of a file's kernels."""
    _dump("spirv", selection, **options)


@main.command("dump-wgsl")
@dump_options
@click.option("--subgroups", is_flag=True, help="Use the device's planes, and do not emulate them.")
def dump_wgsl(selection: Selection, subgroups: bool, **options: Any) -> None:
    """Print or write the WGSL of a file's kernels."""
    _dump("wgsl", selection, arch="subgroups" if subgroups else None, **options)


@main.command("dump-ptx")
@dump_options
@click.option(
    "--arch",
    metavar="sm_NN",
    shell_complete=completer_of(PTX_ARCHS),
    help=f"The GPU's architecture.  [default: {DEFAULT_ARCH}]",
)
def dump_ptx(selection: Selection, **options: Any) -> None:
    """Print or write the PTX of a file's kernels."""
    _dump("ptx", selection, **options)


@main.command("dump-ir")
@dump_options
def dump_ir(selection: Selection, **options: Any) -> None:
    """Print the IR of a file's kernels."""
    _dump("ir", selection, **options)


@main.command()
@selection_options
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
    help="It may be repeated.  [default: all but wgsl]",
)
@click.option(
    "--arch",
    "archs",
    multiple=True,
    metavar="NAME",
    shell_complete=completer_of([*PTX_ARCHS, *cpu_archs()]),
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
    for line in export_file(selection, **options):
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
@file_argument
@kernel_argument
@device_option
def explain(file: Path, kernel: str | None, device: str | None) -> None:
    """Run a script, and say which rewrites its launches got."""
    _choose_device(device)
    click.echo("\n\n".join(explain_launches(file, kernel)))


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


@main.command()
@click.argument("device", required=False, shell_complete=completer_of(KINDS))
def check(device: str | None) -> None:
    """Test a device against NumPy, and print a report for a bug.

    It takes about a minute, and exits with 1 if anything fails.
    """
    from cubepy.cli.checking import check_device  # here, since it imports the whole library

    if not check_device(device, click.echo):
        sys.exit(1)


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
        run_script(file, arguments)
    except SystemExit as stop:
        if stop.code:
            raise
    if unreported.report_all():
        sys.exit(1)


@main.command(context_settings={"ignore_unknown_options": True})
@file_argument
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@device_option
@click.option("--profile", is_flag=True, help="Print a table of kernels, and write a trace.")
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Where the trace goes; it implies --profile.  [default: NAME.trace.json]",
)
def run(
    file: Path, arguments: tuple[str, ...], device: str | None, profile: bool, trace: Path | None
) -> None:
    """Run a script, with a chosen default device.

    A FILE of - is standard input. ARGUMENTS go to the script.
    """
    _choose_device(device)
    if not (profile or trace):
        _run_to_the_end(file, arguments)
        return
    trace = trace or Path(f"{'stdin' if file == STDIN else file.stem}.trace.json")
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
