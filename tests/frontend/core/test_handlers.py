"""A new kind of value needs only its own handlers. This file adds one: the Gaussian integers."""

import ast
import dataclasses

import numpy as np
import pytest

from cubepy import CompileError
from cubepy.frontend.core import numbers
from cubepy.frontend.core.handlers import Handlers, handles
from cubepy.frontend.core.values import RunTime
from cubepy.frontend.operations import operators
from cubepy.frontend.operations.calls import builtin
from tests.frontend.tools import agrees, define, lowered


def gaussian(real, imag):
    """Outside kernels, Python's own complex numbers say what the results should be."""
    return complex(real, imag)


@dataclasses.dataclass(eq=False)
class Gaussian(RunTime):
    real: object
    imag: object

    description = "a Gaussian integer"


@builtin(gaussian, always=True)
def _make(ctx, real, imag):
    return Gaussian(numbers.number(ctx, real), numbers.number(ctx, imag))


def _conjugate(ctx, z):
    return Gaussian(z.real, operators.unary(ctx, ast.USub(), z.imag))


@handles(Gaussian)
class GaussianHandlers(Handlers):
    methods = {"conjugate": _conjugate}  # noqa: RUF012
    functions = {np.conj: _conjugate}  # noqa: RUF012

    def attribute(self, ctx, z, name):
        return getattr(z, name) if name in ("real", "imag") else super().attribute(ctx, z, name)

    def binary(self, ctx, op, a, b, in_place):
        if not isinstance(op, ast.Add | ast.Sub):
            return NotImplemented
        a, b = (x if isinstance(x, Gaussian) else _make(ctx, x, 0) for x in (a, b))
        parts = (a.real, b.real), (a.imag, b.imag)
        return Gaussian(*(operators.binary(ctx, op, *pair) for pair in parts))

    def unary(self, ctx, op, z):
        return Gaussian(*(operators.unary(ctx, op, part) for part in (z.real, z.imag)))

    def compare(self, ctx, op, a, b):
        if not isinstance(op, ast.Eq):
            return NotImplemented
        return operators.compare(ctx, op, (a.real, a.imag), (b.real, b.imag))

    def flatten(self, z):
        return None, (z.real, z.imag)

    def unflatten(self, key, parts):
        return Gaussian(*parts)


def test_a_new_kind_has_operators_and_passes_through_control_flow(client):
    def walk(a, b, steps):
        z, path = gaussian(0, 0), [gaussian(a, b), gaussian(b, 1)]
        for n in range(steps):
            z += path[n % 2]
            if z.real > 5:
                z = 1 - np.conj(z)
                continue
            z = -z.conjugate() if z != path[0] else z + 2
        return z.real, z.imag, z == gaussian(0, 0)

    agrees(client, walk, [(a, b, n) for a in (-3, 4) for b in (0, 7) for n in range(6)])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("z * 2", r"`\*` cannot be used on a Gaussian integer and int"),
        ("z < z", "cannot compare a Gaussian integer with a Gaussian integer"),
        ("z[0]", "a Gaussian integer cannot be indexed"),
        ("z.phase", "a Gaussian integer has no attribute `phase`"),
        ("z.real = 1", "cannot assign to the attribute `real` of a Gaussian integer"),
        ("z.conjugate(1)", r"conjugate\(\): too many positional arguments"),
        ("a, b = z", "cannot loop over a Gaussian integer"),
        ("x[0] = z", "cannot store a Gaussian integer in an array of i32"),
    ],
)
def test_what_a_kind_leaves_out_is_refused_at_its_line(line, message):
    source = f"""
    @cube(launch=True)
    def kernel(x: Array[i32]):
        z = gaussian(x[0], 1)
        {line}
    """
    with pytest.raises(CompileError, match=message) as caught:
        lowered(define(source, gaussian=gaussian)["kernel"])
    assert caught.value.line == 4
