"""A compiled program as bytes: a line of JSON, then the binary. Reading it back runs no code."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from cubepy.codegen.abi import Binding, LaunchPlan
from cubepy.errors import Location
from cubepy.ir.expressions import Term
from cubepy.ir.facts import Grid, Slot
from cubepy.ir.notes import Note
from cubepy.ir.reports import Fault, Field, Print
from cubepy.ir.schedules import (
    Choice,
    Factors,
    Panel,
    Schedule,
    Size,
    SpreadLoop,
    Staging,
    TileProduct,
)
from cubepy.ir.types import DType, type_named
from cubepy.ir.warpgroups import SlidingView, TensorMap, View

_RECORDS = LaunchPlan, Grid, Term, Binding, Slot, Fault, Location, Print, Field, Note
_MAPS = TensorMap, View, SlidingView
_SCHEDULES = Choice, Schedule, Size, Factors, SpreadLoop, Staging, Panel, TileProduct
_MAKERS: dict[str, Any] = {
    **{cls.__name__: cls for cls in (*_RECORDS, *_MAPS, *_SCHEDULES)},
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "DType": type_named,
}


def encode(plan: LaunchPlan, notes: list[Note], binary: bytes) -> bytes:
    return json.dumps(_plain((plan, tuple(notes))), separators=(",", ":")).encode() + b"\n" + binary


def decode(data: bytes) -> tuple[LaunchPlan, list[Note], bytes]:
    head, _, binary = data.partition(b"\n")
    plan, notes = _rebuilt(json.loads(head))
    return plan, list(notes), binary


def encode_choice(choice: Choice) -> bytes:
    return json.dumps(_plain(choice), separators=(",", ":")).encode()


def decode_choice(data: bytes) -> Choice:
    choice: Choice = _rebuilt(json.loads(data))
    return choice


def _plain(thing: Any) -> Any:
    """Whatever JSON lacks becomes a list that starts with the name of its type."""
    if thing is None or isinstance(thing, str | int | float):
        return thing
    if isinstance(thing, DType):
        return ["DType", thing.name]
    name = type(thing).__name__
    if name not in _MAKERS:
        raise TypeError(f"a plan holds a {name}, which is not among the stored records")
    if dataclasses.is_dataclass(thing):
        thing = [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    return [name, *map(_plain, thing)]


def _rebuilt(plain: Any) -> Any:
    return _MAKERS[plain[0]](*map(_rebuilt, plain[1:])) if isinstance(plain, list) else plain
