"""Compiles a kernel for a host other than cubepy, with no device and no arguments at hand."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from cubepy.codegen.literals import as_json
from cubepy.codegen.manifest import manifest, this_platform
from cubepy.codegen.targets import (
    DEFAULT_ARCH,
    LAVAPIPE_LOOP_LIMIT,
    TRANSLATED,
    VULKAN_FEATURES,
    WGSL_SHARED_BYTES,
    X86_LEVELS,
    cpu_target,
    ptx_target,
    spirv_target,
    wgsl_target,
)
from cubepy.compiler import Compiled, Options, Request
from cubepy.compiler.driver import compile_kernel
from cubepy.errors import ArgumentTypeError, ArgumentValueError, CompileError
from cubepy.ir.facts import (
    THREADS,
    Argument,
    ComptimeArgument,
    Grid,
    StructArgument,
    TensorArgument,
    TensorFacts,
    Triple,
)
from cubepy.ir.target import Target
from cubepy.ir.types import NUMBER_TYPES, f32, i32, scalar_type
from cubepy.lang.annotations import admits, describe, item_type
from cubepy.lang.function import CubeFunction
from cubepy.lang.types import VectorOf
from cubepy.launch.geometry import as_triple, check_dim
from cubepy.launch.parameters import (
    Parameter,
    assemble,
    checked_comptime,
    parameters_of,
    scalar_argument,
)
from cubepy.runtime.tensor import as_shape


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    """What `kernel.compile` gives."""

    text: str
    """SPIR-V assembly, WGSL, PTX or LLVM IR."""
    binary: bytes
    """SPIR-V words, WGSL, PTX or an object file."""
    manifest: dict[str, Any]
    """How to launch it, ready for `json.dump`."""


def export_target(name: str, arch: str | None) -> Target:
    if not isinstance(arch, str | None):
        raise ArgumentTypeError(f"`arch` is a name such as 'sm_90', not {arch!r}")
    if name == "ptx":
        return ptx_target(arch or DEFAULT_ARCH, ["export"])
    if name == "wgsl":
        if arch not in (None, "subgroups"):
            raise ArgumentValueError(f"the only `arch` of wgsl is 'subgroups', not {arch!r}")
        return wgsl_target(subgroups=bool(arch))
    if name not in ("spirv", "cpu"):
        raise ArgumentValueError(f"unknown target {name!r}: choose from spirv, ptx, cpu, wgsl")
    if name == "spirv":  # NoContraction is enough for Vulkan, but hosts on wgpu lose it
        if arch is not None:
            raise ArgumentValueError("`arch` applies only to the targets ptx, cpu and wgsl")
        return spirv_target([*VULKAN_FEATURES, "export"])
    if arch not in (None, *cpu_archs()):
        raise ArgumentValueError(f"unknown CPU {arch!r}: choose from {', '.join(cpu_archs())}")
    target = cpu_target(None if arch == "native" else arch)
    return dataclasses.replace(target, features=target.features | {"export"})


def cpu_archs() -> list[str]:
    return ["native", *(X86_LEVELS if this_platform() == "linux x86_64" else ())]


def type_variables(leaves: Sequence[Parameter]) -> dict[str, TypeVar]:
    spellings = [leaf.declared.type for leaf in leaves if not leaf.is_comptime]
    spellings += [spelling.element for spelling in spellings if isinstance(spelling, VectorOf)]
    return {spelling.__name__: spelling for spelling in spellings if isinstance(spelling, TypeVar)}


def _leaves(kernel: CubeFunction, absent: Collection[str] = ()) -> list[Parameter]:
    return [leaf for parameter in parameters_of(kernel, absent) for leaf in parameter.leaves()]


def _absent(kernel: CubeFunction, values: Mapping[str, Any]) -> list[str]:
    """The optional leaves that `values` leaves out, by giving them None."""
    names = [
        leaf.name for leaf in _leaves(kernel) if leaf.declared.optional and leaf.name in values
    ]
    if wrong := [name for name in names if values[name] is not None]:
        raise ArgumentValueError(
            f"`{wrong[0]}` is passed at run time, so its value can only be None"
        )
    return names


def _defaults(kernel: CubeFunction) -> dict[str, Any]:
    parameters = inspect.signature(kernel._function).parameters
    return {name: p.default for name, p in parameters.items() if p.default is not p.empty}


def _partitions(kernel: CubeFunction) -> list[str]:
    return [p.name for p in parameters_of(kernel) if p.declared.role == "partition"]


def missing_values(kernel: CubeFunction, values: Mapping[str, Any]) -> list[str]:
    """The comptime values and ranks that have neither a value nor a default."""
    suffixes = {"comptime": "", "tensor": ".ndim"}
    needed = [
        leaf.name + suffixes[leaf.declared.role]
        for leaf in _leaves(kernel, _absent(kernel, values))
        if leaf.declared.role in suffixes
    ]
    needed = [name for name in needed if name.removesuffix(".ndim") not in _partitions(kernel)]
    return [name for name in needed if name not in values and name not in _defaults(kernel)]


def values_of(request: Request) -> dict[str, Any]:
    """The values that export the specialisation that a launch asked for."""
    values = {variable.__name__: item for variable, item in request.bound.items()}
    pending = list(request.arguments)
    for argument in pending:
        if isinstance(argument, StructArgument):
            pending += argument.fields
        elif isinstance(argument, ComptimeArgument):
            values[argument.name] = argument.value
        elif isinstance(argument, TensorArgument):
            values[f"{argument.name}.ndim"] = argument.facts.ndim
            values[f"{argument.name}.dtype"] = argument.facts.item
            if argument.facts.by_columns:
                values[f"{argument.name}.transposed"] = True
    return {name: values[name] for name in value_names(request.kernel) if name in values}


def value_names(kernel: CubeFunction) -> list[str]:
    """The names that `values` may have."""
    leaves = _leaves(kernel)
    names = [leaf.name for leaf in leaves if leaf.is_comptime or leaf.declared.optional]
    names += type_variables(leaves)
    tensors = [leaf.name for leaf in leaves if leaf.declared.role == "tensor"]
    names += [f"{name}.{fact}" for fact in ("ndim", "transposed") for name in tensors]
    return names + [
        f"{leaf.name}.dtype"
        for leaf in leaves
        if leaf.is_tensor and leaf.declared.type in (None, int, float)
    ]


def export_request(
    kernel: CubeFunction,
    options: Options,
    target: Target,
    values: Mapping[str, Any],
    cube_dim: Any,
    checked: bool,
    rewrite: bool,
    forall: bool = False,
) -> Request:
    """The `Request` that a launch would make, with `values` in place of real arguments."""
    name, known = kernel.__name__, value_names(kernel)
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(f"`values` must be a dict by name, not {type(values).__name__}")
    values = {getattr(key, "__name__", key): value for key, value in values.items()}
    if unknown := [key for key in values if key not in known]:
        raise ArgumentValueError(
            f"{name} has no comptime value `{unknown[0]}`; it has: {', '.join(known) or 'none'}"
        )
    if missing := missing_values(kernel, values):
        raise CompileError(
            f"{name} needs a value for {', '.join(f'`{key}`' for key in missing)}",
            kernel._location,
            f"pass values={{{', '.join(f'{key!r}: ...' for key in missing)}}}",
        )
    if checked and target.backend == "wgsl":  # Deno runs on lavapipe where there is no GPU
        target = dataclasses.replace(target, loop_limit=LAVAPIPE_LOOP_LIMIT)
    absent = _absent(kernel, values)
    values, leaves = _defaults(kernel) | values, _leaves(kernel, absent)
    for partition in _partitions(kernel):
        shape = values[f"{partition}.shape"] = as_shape(values[f"{partition}.shape"])
        values[f"{partition}.ndim"] = len(shape)
    bound: dict[Any, Any] = {}
    for key, variable in type_variables(leaves).items():
        _choose_type(variable, key, values, bound)
    found: dict[str, Argument] = {}
    run_time = [leaf.name for leaf in leaves if not leaf.is_comptime]
    for leaf in leaves:
        where = f"`{leaf.name}` of {name}"
        if leaf.is_comptime:
            found[leaf.name] = ComptimeArgument(
                leaf.name, checked_comptime(where, leaf.declared.type, values[leaf.name])
            )
        elif leaf.is_tensor:
            tensor = _tensor(leaf, run_time.index(leaf.name), values, bound, rewrite)
            may_overlap = tensor.aliased and target.backend != "wgsl"  # which WebGPU forbids
            found[leaf.name] = dataclasses.replace(tensor, aliased=may_overlap)
        else:
            found[leaf.name] = scalar_argument(leaf, run_time.index(leaf.name), None, bound, where)
    dim = as_triple(cube_dim, "cube_dim", 1)
    check_dim(dim, target, target.backend)
    rank = max(axis + 1 for axis in range(3) if axis == 0 or dim[axis] > 1) if rewrite else 3
    options = dataclasses.replace(options, optimize=options.optimize and rewrite)
    if kernel._is_tiled:  # the compiler picks the cubes, and the manifest says which
        dim, rank, forall = (1, 1, 1), 1 if _partitions(kernel) else 3, False
    return Request(
        kernel,
        options,
        assemble(parameters_of(kernel, absent), found),
        bound,
        Grid(dim, rank, exact=forall, folded=forall and target.backend == "wgsl"),
        _fitted(target, dim, rewrite),
        checked,
    )


def _fitted(target: Target, dim: Triple, rewrite: bool) -> Target:
    """The target of one module."""
    if target.backend == "wgsl":  # the compiler's own cubes must suit any device
        return dataclasses.replace(target, max_units=max(math.prod(dim), THREADS))
    added: Collection[str] = ()
    if target.backend == "ptx" and rewrite:  # and so with tensor maps, which other exports lack
        added = ptx_target(target.arch).features
    elif target.backend == "spirv" and not rewrite:  # it also serves wgpu on Metal and Direct3D
        added = (*TRANSLATED, "avoids_i64")
    return dataclasses.replace(target, features=target.features | {*added})


def _choose_type(spelling: Any, key: str, values: Mapping[str, Any], bound: dict[Any, Any]) -> Any:
    given = values.get(key)
    options = (
        [f32, i32, *NUMBER_TYPES.values()]
        if given is None
        else [NUMBER_TYPES.get(given) if isinstance(given, str) else scalar_type(given)]
    )
    for option in options:
        if option and admits(spelling, option, bound):
            return option
    raise ArgumentTypeError(
        f"`{key}` must be {describe(spelling, {}) if spelling else 'a type'}, not {given}"
    )


def _tensor(
    leaf: Parameter, position: int, values: Mapping[str, Any], bound: dict[Any, Any], rewrite: bool
) -> TensorArgument:
    spelling, flat = leaf.declared.type, leaf.declared.role == "array"
    if of_vectors := isinstance(spelling, VectorOf):  # as in a launch, the frontend groups them
        spelling = spelling.element
    open_ended = spelling in (None, int, float, complex)
    item = (
        _choose_type(spelling, f"{leaf.name}.dtype", values, bound)
        if open_ended
        else item_type(spelling, bound)
    )
    assert item is not None
    ndim = 1 if flat else values[f"{leaf.name}.ndim"]
    if type(ndim) is not int or not 0 <= ndim <= 64:
        raise ArgumentValueError(f"`{leaf.name}.ndim` must be an int from 0 to 64, not {ndim!r}")
    dense = flat or rewrite
    facts = TensorFacts(item, ndim, dense, dense or of_vectors, rewrite, rewrite, forward=rewrite)
    facts = facts._replace(whole_pieces=rewrite and ndim > 1)
    if facts.whole_pieces and not of_vectors and values.get(f"{leaf.name}.transposed"):
        facts = facts._replace(
            contiguous=False, unit_stride=False, rows_aligned=False, by_columns=True
        )
    return TensorArgument(leaf.name, position, facts, flat, aliased=not rewrite)


def _declarations(request: Request) -> dict[str, dict[str, Any]]:
    """What a manifest needs from the signature: defaults, keyword-only flags and vector lengths."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    kernel = request.kernel
    defaults = _defaults(kernel)
    pending = list(defaults.items())
    for name, default in pending:
        if isinstance(default, tuple | list) or (isinstance(default, np.ndarray) and default.ndim):
            pending += [(f"{name}[{n}]", item) for n, item in enumerate(default)]
    defaults = dict(pending)
    for name, parameter in inspect.signature(kernel._function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            found[name]["keyword_only"] = True
    for leaf in _leaves(kernel, _absent(kernel, values_of(request))):
        if leaf.is_tensor and isinstance(leaf.declared.type, VectorOf):
            found[leaf.name]["vector"] = leaf.declared.type.length
            if leaf.declared.type.columns:
                found[leaf.name]["columns"] = leaf.declared.type.columns
        elif not leaf.is_tensor and leaf.name in defaults:
            found[leaf.name]["default"] = as_json(defaults[leaf.name])
    return found


def _compiled(request: Request) -> Compiled:
    """WGSL keeps to the shared memory of any device, unless the kernel cannot do without more."""
    target = request.target
    larger = [size for size in WGSL_SHARED_BYTES if size > target.shared_bytes]
    try:
        return compile_kernel(request)
    except CompileError as error:
        if target.backend != "wgsl" or not larger or "shared memory" not in error.message:
            raise
    target = dataclasses.replace(target, shared_bytes=larger[0])
    return _compiled(dataclasses.replace(request, target=target))


def export(request: Request, name: str | None = None) -> CompiledKernel:
    """`name` is the one that `cubepy.load` will give it."""
    compiled, kernel = _compiled(request), request.kernel
    description = manifest(
        name or kernel.__name__,
        compiled.program,
        compiled.function,
        request.target,
        request.arguments,
        request.grid,
        _declarations(request),
        compiled.premises,
    )
    return CompiledKernel(compiled.program.describe(), compiled.program.binary, description)
