import sys
from typing import ClassVar, NamedTuple

import numpy as np
import pytest

from cubepy import UNIT_POS, Array, Comptime, cube, f32, i32, shared, struct, sync_cube, vector
from tests.tools import floats, ints, python, run


@struct
class Span:
    UNIT: ClassVar[str] = "m"
    low: i32
    high: i32


class Cell(NamedTuple):
    row: int
    column: int


@cube
def inspected(v):
    twice = v * 2
    breakpoint()
    return twice


@pytest.fixture
def stops(monkeypatch):
    seen = []

    def hook():
        frame = sys._getframe(1)
        code, unit = frame.f_code, frame.f_globals["ABSOLUTE_POS"]
        seen.append((code.co_filename, frame.f_lineno, code.co_name, unit, dict(frame.f_locals)))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return seen


@pytest.mark.only("debug")
def test_a_breakpoint_shows_the_variables_of_the_unit(client, stops):
    @cube(launch=True)
    def kernel(x: Array[f32], unused: Array[i32], n: Comptime[int]):
        s = shared(i32, (2, 2))
        s[UNIT_POS // 2, UNIT_POS % 2] = UNIT_POS
        sync_cube()
        u, item, rest, row = UNIT_POS, x[UNIT_POS], x[UNIT_POS:], s[1]
        pair, span, arrow = (u, n), Span(i32(u), i32(9)), vector(item, item + 1)
        cell, named = Cell(u, 1), {"u": u}  # noqa: F841
        if u == 2:
            breakpoint()
        x[u] = item + rest[0] * 0 + row[0] + pair[0] + span.low + arrow.x

    run(client, kernel, floats(1, 2, 3, 4), ints(5), 7, dim=4)
    ((file, line, function, unit, names),) = stops
    first = kernel.__wrapped__.__code__.co_firstlineno
    assert (file, line, function, unit) == (__file__, first + 9, "kernel", 2)
    assert (names["u"], names["n"], names["pair"], names["span"]) == (2, 7, (2, 7), Span(2, 9))
    assert type(names["u"]) is int and type(names["item"]) is np.float32 and names["item"] == 3
    assert names["s"].tolist() == [[0, 1], [2, 3]] and names["row"].tolist() == [2, 3]
    assert names["arrow"].tolist() == [3, 4] and names["rest"].shape == (2,)
    assert (repr(names["cell"]), names["named"]) == ("Cell(row=2, column=1)", {"u": 2})


def test_each_unit_stops_in_a_helper_and_other_clients_go_past(client, stops):
    @cube(launch=True)
    def kernel(x: Array[i32]):
        x[UNIT_POS] = inspected(x[UNIT_POS])

    assert run(client, kernel, ints(3, 4), dim=2)[0].tolist() == [6, 8]
    expected = [("inspected", 0, {"v": 3, "twice": 6}), ("inspected", 1, {"v": 4, "twice": 8})]
    assert [stop[2:] for stop in stops] == expected * client.name.startswith("debug")


def test_pdb_stops_at_the_line_and_can_change_an_array(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import numpy as np\n"
        "from cubepy import *\n"
        "@cube(launch=True)\n"
        "def scale(x: Array[i32]):\n"
        "    total = x[0] * 6\n"
        "    breakpoint()\n"
        "    x[0] = total + x[1]\n"
        "scale[1, 1](x := np.array([7, 0], np.int32))\n"
        "print('result', x[0])\n"
    )
    commands = "p int(total) + UNIT_POS\n!x[1] = 100\nc\n"
    done = python(script, input=commands, CUBEPY_DEVICE="debug", PYTHONBREAKPOINT="")
    assert "script.py(6)scale()\n-> breakpoint()" in done.stdout, done.stderr
    assert "(Pdb) 42" in done.stdout and "result 142" in done.stdout
