"""Interprets plane operations, over the units that execute them."""

from __future__ import annotations

from typing import Any

import numpy as np

from cubepy.ir.nodes import Op
from cubepy.ir.ops import OPS
from cubepy.ir.types import DType
from cubepy.runtime.conversions import NDArray
from cubepy.runtime.debug.findings import Findings
from cubepy.runtime.debug.units import PLANE, Batch, Numbers, Units


def _identity(kind: str, dtype: DType) -> Any:
    if kind in ("min", "max"):
        limits = (-np.inf, np.inf) if dtype.is_float else (dtype.min, dtype.max)
        return dtype(limits[kind == "min"])
    if kind == "and":
        return ~dtype(0)
    return dtype(1 if kind == "mul" else -0.0 if dtype.is_float else 0)


def _by_lane(batch: Batch, units: Units, values: Numbers, idle: Any) -> NDArray:
    """A row for each plane."""
    rows = np.full((batch.planes, PLANE), idle)
    rows[units.take(batch.plane), units.take(batch.lane)] = units.take(values)
    return rows


def reduce(batch: Batch, units: Units, op: Op, value: Numbers) -> Numbers:
    combine: Any = OPS[op.attrs["kind"]].evaluate
    rows = _by_lane(batch, units, value, _identity(op.attrs["kind"], op.result.type))
    while (half := rows.shape[1] // 2) > 0:
        rows = combine(rows[:, :half], rows[:, half:])
    return rows[batch.plane, 0]


def scan(batch: Batch, units: Units, op: Op, value: Numbers) -> Numbers:
    combine: Any = OPS[op.attrs["kind"]].evaluate
    dtype = op.result.type
    rows = _by_lane(batch, units, value, _identity(op.attrs["kind"], dtype))
    if not op.attrs["inclusive"]:
        rows = np.roll(rows, 1, axis=1)
        rows[:, 0] = dtype(combine.identity)
    return combine.accumulate(rows, axis=1, dtype=dtype.dtype)[batch.plane, batch.lane]


def ballot(batch: Batch, units: Units, op: Op, value: Numbers) -> Numbers:
    bits = np.packbits(_by_lane(batch, units, value, False), axis=1, bitorder="little")
    return bits.view("<u4")[batch.plane, 0].astype(op.result.type.dtype)


def shuffle(
    batch: Batch, units: Units, op: Op, value: Numbers, lane: Numbers, findings: Findings
) -> Numbers:
    lane = lane % PLANE
    present = _by_lane(batch, units, np.True_, False)[batch.plane, lane]
    if stranded := units.where(~present):
        unit = stranded.index[0]
        findings.report(
            "shuffle from an idle lane",
            (
                f"{batch.name(batch.id[unit])} asks for lane {stranded.take(lane)[0]}, "
                "which does not execute this",
                op,
            ),
            hint="move the shuffle out of the branch or loop, and use its result inside",
        )
    return _by_lane(batch, units, value, op.result.type(0))[batch.plane, lane]
