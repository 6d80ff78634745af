"""On each target, each pure operation and type is spelled, rewritten, or refused at its line."""

import functools
import itertools

import pytest

from cubepy import FeatureNotSupported
from cubepy.codegen.targets import backend_for, cpu_target, ptx_target, spirv_target
from cubepy.compiler import pipeline
from cubepy.errors import Location
from cubepy.ir.builder import Builder
from cubepy.ir.nodes import Function, Region
from cubepy.ir.ops import OPS
from cubepy.ir.types import BOOL, TYPES, f32
from cubepy.ir.verifier import verify

TARGETS = {
    "cpu": cpu_target,
    "old ptx": functools.partial(ptx_target, "sm_70"),
    "new ptx": functools.partial(ptx_target, "sm_90"),
    "spirv": spirv_target,
}
WHERE = Location(__file__, 1, "kernel")


def signatures(name):
    info = OPS[name]
    for dtype in TYPES.values():
        if dtype.kind not in info.kinds:
            continue
        operands = [BOOL if operand == "bool" else dtype for operand in info.operands]
        if name == "cast":
            results = [to for to in TYPES.values() if to is not dtype]
        elif name == "bitcast":
            results = [to for to in TYPES.values() if to.bits == dtype.bits]
        elif name == "truncate":
            results = [to for to in TYPES.values() if to.is_integer and to.bits >= 32]
        else:
            results = [None]
        yield from itertools.product([operands], results)


@pytest.mark.parametrize("kind", TARGETS)
def test_every_pure_operation_has_a_way_or_a_located_refusal(kind):
    target = TARGETS[kind]()
    is_legal = functools.partial(backend_for(target).is_legal, target)
    names = [n for n, info in OPS.items() if info.pure and info.evaluate]
    assert {"add", "cast", "lgamma"} <= set(names)
    for name in names:
        for operands, result in signatures(name):
            b = Builder(Region(operands))
            b.location = WHERE
            b.region.yields = [b.op(name, *b.region.params, type=result)]
            try:
                legal = pipeline.with_library(Function(name, b.region), target)
            except FeatureNotSupported as error:
                # No kernel can name these; the compiler makes them only where they exist.
                exists = target.has("approximations") and operands[0] is f32
                assert name.startswith("approx_") and not exists, f"{name} on {operands}"
                assert f"{WHERE.file.rpartition('/')[2]}:1" in str(error)
            else:
                verify(legal)
                assert all(op.regions or is_legal(op) for op in legal.walk()), name
