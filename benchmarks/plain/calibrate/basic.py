"""The kernels of `benchmarks.plain`'s table, as cases. The model must be nearly exact on these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks.plain import kernels
from benchmarks.plain.suite.cases import Case, Problem, covering, output, torch, uniform
from probes.matvec import dsl_matvec

BASIC: dict[str, tuple[Case, tuple[bool, ...]]] = {}  # each with its values of `reassociate`
_ROWS, _COLUMNS = 8192, 16384
_ITEMS = _ROWS * _COLUMNS
_AS_WRITTEN, _REASSOCIATED, _BOTH = (False,), (True,), (False, True)


def _add(
    name: str,
    kernel: Any,
    modes: tuple[bool, ...],
    args: tuple[Any, ...],
    reference: Callable[..., Any],
    **more: Any,
) -> None:
    problem = Problem(args, reference, **{"tolerance": 2e-3} | more)
    BASIC[name] = Case(name, "basic", kernel.__wrapped__, lambda: problem, {}), modes


def _stencil(u: Any) -> Any:
    u = u.reshape(_ROWS, _COLUMNS)
    out = torch.zeros_like(u)
    out[1:-1, 1:-1] = (u[1:-1, 1:-1] + u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 5
    return out


def _elementwise() -> None:
    flat, x = covering(_ITEMS, 256), uniform(_ITEMS)
    _add(
        "saxpy",
        kernels.saxpy,
        _AS_WRITTEN,
        (2.0, x, x, output(_ITEMS)),
        lambda x, y: 2 * x + y,
        **flat,
    )
    for dtype in ("float32", "float16"):
        args = uniform(_ITEMS, dtype=dtype), output(_ITEMS, dtype=dtype)
        _add(
            f"gelu_{dtype}",
            kernels.gelu,
            _AS_WRITTEN,
            args,
            lambda x: torch.nn.functional.gelu(x),
            **flat,
        )
    args = uniform(_ITEMS, low=0), output(1, fill=0)
    _add(
        "atomic_sum",
        kernels.atomic_sum,
        _AS_WRITTEN,
        args,
        lambda x: x.sum(0, True),
        tolerance=1e-2,
        **flat,
    )
    args = uniform(_ITEMS, low=0, high=256), output(256, dtype="int32", fill=0), 0.0, 256.0
    _add(
        "histogram",
        kernels.histogram,
        _AS_WRITTEN,
        args,
        lambda x: x.long().bincount()[:256],
        **flat,
    )


def _matrices() -> None:
    shape, x = (_ROWS, _COLUMNS), uniform(_ROWS, _COLUMNS)
    for name, kernel, rest, reference in (
        ("bias_add", kernels.bias_add, (uniform(_COLUMNS), output(*shape)), lambda x, b: x + b),
        ("stencil", kernels.stencil, (output(*shape, fill=0),), _stencil),
        ("transpose", kernels.transpose, (output(*shape[::-1]),), lambda x: x.T),
    ):
        _add(name, kernel, _AS_WRITTEN, (x, *rest), reference, extent=shape[::-1])
    for name, kernel, reference in (
        ("flat_stencil", kernels.flat_stencil, _stencil),
        ("flat_transpose", kernels.flat_transpose, lambda x: x.reshape(shape).T),
    ):
        args = uniform(_ITEMS), output(_ITEMS, fill=0), *shape
        _add(name, kernel, _AS_WRITTEN, args, reference, **covering(_ITEMS, 256))


def _reductions() -> None:
    for rows, columns, modes in (
        (16384, 16384, _BOTH),
        (262144, 1024, _BOTH),
        (4096, 4096, _REASSOCIATED),
        (1024, 65536, _REASSOCIATED),
    ):
        args = uniform(rows * columns), uniform(columns), output(rows), columns, rows
        _add(
            f"matvec_{rows}x{columns}",
            dsl_matvec,
            modes,
            args,
            lambda w, x: w.reshape(-1, len(x)) @ x,
            **covering(rows, 256),
        )
    for columns in (8, 4096):
        rows = _ITEMS // columns
        args = uniform(rows, columns), output(rows, columns)
        _add(
            f"softmax_{columns}",
            kernels.softmax,
            _REASSOCIATED,
            args,
            lambda x: x.softmax(1),
            **covering(rows, 256),
        )
    x = uniform(rows, columns)
    args = x, uniform(columns), output(rows, columns), 1e-6
    _add(
        "rms_norm",
        kernels.rms_norm,
        _REASSOCIATED,
        args,
        lambda x, w: x * w / (x.square().mean(1, True) + 1e-6).sqrt(),
        **covering(rows, 256),
    )
    _add(
        "column_sums",
        kernels.column_sums,
        _BOTH,
        (x, output(columns)),
        lambda x: x.sum(0),
        extent=columns,
    )


_elementwise()
_matrices()
_reductions()
