"""Makes the same loop in Numba from a kernel's own source.

The body goes inside loops over the units, with X innermost. Comptime parameters become constants,
float literals become float32, and generators and `@`, which Numba lacks or hands to BLAS, become
loops. Numba has no 16-bit floats on the CPU, so it gets such arrays in float32.
"""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from benchmarks.plain.suite.cases import Buffer, Case, Problem
from benchmarks.plain.suite.trial import Trial, start_value, to_numpy

_inlined = numba.njit(inline="always", error_model="numpy")


@_inlined
def _atomic_add(x, index, value):
    old = x[index]
    x[index] = old + value
    return old


@_inlined
def _atomic_max(x, index, value):
    x[index] = max(x[index], value)


@_inlined
def _dot(a, b):
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


_STAND_INS = {
    "f32": np.float32,
    "i32": np.int32,
    "atomic_add": _atomic_add,
    "atomic_max": _atomic_max,
    "rsqrt": _inlined(lambda x: np.float32(1) / math.sqrt(x)),
    "np": np,
    "_dot": _dot,
}


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Translator(ast.NodeTransformer):
    def __init__(self, is_integer: bool) -> None:
        self._is_integer = is_integer  # whether the kernel has no floats at all
        self._hoisted: list[ast.stmt] = []
        self._reductions = 0

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        statement = self.generic_visit(node)
        before, self._hoisted = self._hoisted, []
        return [*before, statement]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Continue()  # no kernel of the suite returns from inside a loop

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return _expression(f"f32({node.value!r})") if isinstance(node.value, float) else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if ast.unparse(node) == "math.inf":
            return _expression("f32(math.inf)")
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.MatMult):
            return ast.Call(ast.Name("_dot"), [node.left, node.right], [])
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name, args = ast.unparse(node.func), node.args
        if name == "local":
            return _expression(f"np.empty({ast.unparse(args[1])}, {ast.unparse(args[0])})")
        if name == "reversed":
            return _expression(f"range({ast.unparse(args[0].args[0])} - 1, -1, -1)")
        if args and isinstance(args[0], ast.GeneratorExp):
            return self._as_loop(name, args[0])
        return node

    def _as_loop(self, reduction: str, generator: ast.GeneratorExp) -> ast.expr:
        self._reductions += 1
        result, item = f"_result{self._reductions}", ast.unparse(generator.elt)
        starts = {"sum": "f32(0)", "min": "f32(math.inf)", "max": "f32(-math.inf)"}
        if self._is_integer:
            starts = {"sum": "0", "min": "2**31 - 1", "max": "-2**31"}
        heads = []
        for clause in generator.generators:
            heads.append(f"for {ast.unparse(clause.target)} in {ast.unparse(clause.iter)}:")
            heads += [f"if {ast.unparse(condition)}:" for condition in clause.ifs]
        update = f"{result} + ({item})" if reduction == "sum" else f"{reduction}({result}, {item})"
        nest = [" " * depth + line for depth, line in enumerate([*heads, f"{result} = {update}"])]
        self._hoisted += ast.parse("\n".join([f"{result} = {starts[reduction]}", *nest])).body
        return ast.Name(result)


def _three(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return (*np.atleast_1d(size).tolist(), 1, 1)[:3]


def _source(case: Case, problem: Problem, parameters: list[str]) -> str:
    [function] = ast.parse(textwrap.dedent(inspect.getsource(case.function))).body
    is_integer = not any("float" in buffer.dtype for buffer in problem.buffers)
    body = _Translator(is_integer).visit(ast.Module(function.body, []))
    positions = ["ABSOLUTE_POS = (ABSOLUTE_POS_Z * _ny + ABSOLUTE_POS_Y) * _nx + ABSOLUTE_POS_X"]
    for axis, dim in zip("XYZ", _three(problem.dim or 1), strict=True):
        positions.append(f"CUBE_DIM_{axis} = {dim}")
        positions.append(f"CUBE_POS_{axis}, UNIT_POS_{axis} = divmod(ABSOLUTE_POS_{axis}, {dim})")
    unit = "\n".join([*positions, ast.unparse(ast.fix_missing_locations(body))])
    return (
        f"def loop(_nx, _ny, _nz, {', '.join(parameters)}):\n"
        " for ABSOLUTE_POS_Z in range(_nz):\n"
        "  for ABSOLUTE_POS_Y in range(_ny):\n"
        f"   for ABSOLUTE_POS_X in range(_nx):\n{textwrap.indent(unit, '    ')}"
    )


def checked_loop(case: Case, trial: Trial) -> Callable[[], None]:
    """The call to time, on arrays of its own. It has given the right result once."""
    problem, inputs = trial.problem, iter(trial.inputs)
    scope = case.function.__globals__ | _STAND_INS
    scope |= {name: np.float32(value) for name, value in scope.items() if type(value) is float}
    args, outputs, counters = {}, [], []
    signature = inspect.signature(case.function)
    for (name, parameter), arg in zip(signature.parameters.items(), problem.args, strict=True):
        annotation = str(parameter.annotation)
        if isinstance(arg, Buffer):
            dtype = "float32" if "float" in arg.dtype else arg.dtype
            if arg.has_data:
                array = to_numpy(next(inputs)).astype(dtype)
            else:
                array = np.full(arg.shape, start_value(arg), dtype)
            outputs += [array] * arg.is_output
            counters += [array] * arg.is_counter
            args[name] = array.reshape(-1) if "Array" in annotation else array
        elif "Comptime" in annotation:
            scope[name] = arg
        else:
            args[name] = np.float32(arg) if isinstance(arg, float) else arg
    exec(_source(case, problem, list(args)), scope)
    loop = numba.njit(error_model="numpy")(scope["loop"])
    extent = np.multiply(_three(problem.extent or problem.count), _three(problem.dim or 1)).tolist()

    def run() -> None:
        for count in counters:
            count[0] = 0
        loop(*extent, *args.values())

    run()
    trial.compare(outputs)
    return run
