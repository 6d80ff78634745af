"""A change reaches all that it would reach in Python and NumPy, or is refused."""

import os
import random
import textwrap
import types

import numpy as np
import pytest

from cubepy import CompileError
from tests.frontend.tools import define, lowered
from tests.tools import floats, run

HEAD = """\
vec3 = Vector[f32, 3]
@struct
class Window:
    low: f32
    at: vec3
@struct
class State:
    total: f32
    gain: f32
    window: Window
    rate: float = 1.0
    def add(self, v):
        self.total += v
    def next(self):
        self.total = self.total * 3 + 1
        return self.total
@cube
def double(v):
    v *= 2
@cube
def bumped(t: f32):
    t += 1
    return t
"""
FIRST_LINE = HEAD.count("\n") + 3


def kernel_of(parameters, body, decorator="cube(launch=True)"):
    source = f"{HEAD}@{decorator}\ndef kernel({parameters}):\n{textwrap.indent(body, '    ')}\n"
    return define(source)["kernel"]


def with_state(body):
    return kernel_of(
        "s: State, v: vec3, x: Array[vec3], ws: Array[Window], out: Array[f32], n: int", body
    )


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("s.total += 1.0", 0),
        ("s.total = 0.0", 0),
        ("out[0] = s.total\ns.total += 1.0\nout[1] = s.gain", 1),
        ("for j in range(n):\n    s.total += out[j] * s.gain", 1),
        ("for j in unroll(range(3)):\n    s.total = s.total + out[j]", 1),
        ("s.total += 1\ns.total += 2", 0),
        ("if n:\n    s.total += 1\nelse:\n    out[0] = s.total", 1),
        ("if n:\n    s.total += 1\n    return\nout[0] = s.total", 1),
        ("s.total, s.gain = s.gain, s.total", 0),
        ("s.window.low -= 1", 0),
        ("s.window.at += v", 0),
        ("w = s.window\nw.at.x = 1", 1),
        ("s.add(out[0])", 0),
        ("v.x += 1", 0),
        ("v[n] = 1", 0),
        ("v *= 2", 0),
        ("for j in range(n):\n    v *= 2", 1),
        ("q = x[1]\nq *= 2.0", 1),
        ("q = x[1]\nq *= 2.0\nq = x[2]\nx[0] = q", 1),
        ("for q in x:\n    out[0] += q.x\n    q *= 2.0", 2),
        ("q = x[1]\nfor j in range(n):\n    q += v", 2),
        ("q = x[0] if n else x[1]\nq += 1", 1),
        ("q = ws[0].at\nq += 1", 1),
        ("q = x[1]\nq += 1\nx[1] = q\nq += 1", 3),
        ("both = [x[0], x[1]]\nboth[0] *= 2", 1),
        ("double(x[1])", 0),
    ],
)
def test_a_change_to_a_copy_that_is_never_read_is_refused(body, line):
    with pytest.raises(CompileError, match="never read") as caught:
        lowered(with_state(body))
    assert caught.value.line == FIRST_LINE + line


@pytest.mark.parametrize(
    "body",
    [
        "s.total += 1\nout[0] = s.total - 1",
        "s.total = 0.0\ns.add(out[0])\nout[0] = s.total",
        "s.rate = 0.0\nfor j in unroll(range(2)):\n    s.rate += f16(out[j])\nout[0] = s.rate",
        "out[0] = s.next()\nout[1] = s.next()",
        "a = s.next()\nout[0] = a",
        "out[0] = s.total\ns.add(1)",
        "for j in range(n):\n    out[j] = s.total\n    s.total += 1",
        "for j in unroll(range(3)):\n    out[j] = s.total\n    s.total += 1",
        "for j in range(n):\n    if out[j]:\n        s.total += 1\n        break\nout[0] = s.total",
        "w = s.window\nw.low += 1\nout[0] = s.window.low",
        "s.window.at.x = 2\nws[0] = s.window",
        "s.total += 1\nr = s if n else State(1, 2, ws[0])\nout[0] = r.total",
        "def get():\n    return s.total\ns.total += 1\nout[0] = get()",
        "q = x[1]\nq *= 2.0\nx[1] = q",
        "q = x[1]\nfor j in range(n):\n    x[j] = q\n    q += v",
        "q = x[1]\nwhile q.x < 9:\n    q *= 2",
        "x[1] *= 2\nws[0].at += v\nw = ws[1]\nw.at *= 2\nq = x[0]\nq[:2] += 1",
        "q = vector(out[0], 1.0)\nq *= 2\nown = Window(1, v * 2)\nown.low += 1\nn += 1",
    ],
)
def test_a_change_that_is_read_or_that_python_loses_too_compiles(body):
    assert lowered(with_state(body)).name == "kernel"


def as_numpy(body, **names):
    exec(body, names | {"np": np, "unroll": lambda items: items})


@pytest.mark.parametrize(
    "body",
    [
        "r = x[2]\nx[2] = 3 * x[2]\nr[0] += 1.0",
        "r = x[2]\nx[n] = 3 * x[n]\nr[0] = r[0] + r[1]\nx[0] = r",
        "r = x[2]\nx[2] *= x[1]\nx[0] = x[2]",
        "a, b = x[2], x[n]\na[0] += 1\nb[0] += 2\na[0] *= 2",
        "r = x[2]\nfor j in range(3):\n    r[1] += 1\n    x[j] = x[j] * 2",
        "r = x[2]\nif n:\n    x[2] = x[0]\nr[0], r[1] = r[1], r[0]",
        "both = [x[1], x[2]]\nx[2] = x[0]\nboth[1][0] = both[1][0] + 1\nboth[n - 1][2] += 1",
        "r = x[2]\nx[2] = x[0]\nr[:2] += 1",
        "h = x[1][1:]\nh[0] = 50\nx[0][:2][1] += 1",
        "r = x[2]\nif n > 5:\n    x[2] = x[0]\nelse:\n    t = r[0]\n    r[0] = t + 1",
        "a, b = x[2], x[n]\na += 1\nx[2] = a\nb *= 2\nx[n] = b",
        "r = x[2]\nx[2][0] = 5\nx[0][0] = r[1]\nr[1] += r[0]\nx[1] = r",
        "r = x[2]\nx[2] = r\nt = r[0]\nr[0] = t + 1",
    ],
)
def test_a_change_through_a_copy_starts_from_the_item_as_it_is(client, body):
    x = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    (found,) = run(client, kernel_of("x: Array[vec3], n: int", body), x, 2)
    as_numpy(body, x=x, n=2)
    np.testing.assert_array_equal(found, x)


def test_two_copies_of_one_struct_both_change_it(client):
    body = "a, b = ws[0], ws[n]\na.low += 1\nb.low = b.low + 2\natomic_add(out, 0, b.low)\n"
    kernel = kernel_of(
        "ws: Array[Window], out: Array[f32], n: int", body + "a.at += 1\nb.at.y *= 5"
    )
    ws = np.zeros(1, kernel._function.__globals__["Window"])
    ws, out = run(client, kernel, ws, floats(0), 0)
    assert (ws["low"][0], ws["at"][0].tolist(), out[0]) == (3, [1, 5, 1], 3)


def test_a_change_that_was_worked_out_from_an_overwritten_copy_is_refused():
    with pytest.raises(CompileError, match="overwritten at") as caught:
        lowered(with_state("r = x[2]\nx[2] = 3 * x[2]\nt = r[0]\nr[0] = t + 1"))
    assert caught.value.line == FIRST_LINE + 3


@pytest.mark.parametrize(
    "body",
    [
        "r = x[2]\nx[2] = 3 * x[2]\nr += 1\nx[2] = r",
        "w = ws[n]\nws[n].low += 1\nout[0] = w.low",
        "w = ws[n]\nif n:\n    ws[n].at += v\nx[0] = w.at",
        "w = ws[n]\nfor j in range(n):\n    out[j] = w.at.x\n    ws[n].at.x = j",
        "a, b = x[0], x[0]\na.x = 1\nx[1] = b",
    ],
)
def test_a_copy_that_misses_a_change_to_its_item_is_refused(body):
    with pytest.raises(CompileError, match=r"overwritten at|changed it there"):
        lowered(with_state(body))


def test_a_copy_outlives_a_store_of_its_item(client):
    body = "old = x[0]\nx[0] = x[n]\nx[n] = old\nx[0] -= old"
    (x,) = run(client, kernel_of("x: Array[vec3], n: int", body), floats(1, 2, 3, 7, 7, 7), 1)
    assert x.tolist() == [6, 5, 4, 1, 2, 3]


def on_tiles(body):
    body = (
        f"t = tile.load(x, (0, 0), (4, 4))\n{body}\ntile.store(x, (0, 0), r + tile.zeros((4, 4)))"
    )
    return kernel_of("x: Tensor[f32], n: int", body, "tile.kernel")


def on_vectors(body):
    body = f"t = x[0] * 1\n{body}\nx[0][: len(r)] = r"
    return kernel_of("x: Array[Vector[f32, 4]], n: int", body)


SHARED = [
    "r = t\nt += 1",
    "r = t\nr *= 2\nr = t",
    "r = bumped(t) + t",
    "pair = (t, 1)\nt += 1\nr = pair[0]",
    "pair = [t, t]\npair[0] += 1\nr = pair[1]",
    "named = {'t': t}\nt += 1\nr = named['t']",
    "r = t\nif n:\n    t += 1",
    "r = t\nfor j in range(n):\n    t += 1",
    "r = t if n else t * 2\nt += 1",
    "u = t if n else t * 2\nu += 1\nr = t",
    "r = t * 0\nfor j in range(n):\n    t += 1\n    if j == 0:\n        r = t",
    "r, u = t * 0, t * 0\nfor j in range(n):\n    t += 1\n    r = r + t - u\n    u = t",
    "r = t[:1]\nt += 1",
]
THROUGH_SLICES = ["u = t[:1]\nu += 1\nr = t", "u, r = t[:2], t[1:2]\nu += 1"]
APART = [
    "u = t\nt += 1\nr = t",
    "r = t\nt = t + 1\nr = r * t",
    "r = t.copy()\nt += 1\nr *= t",
    "u = t * 2\nfor j in range(n):\n    t, u = u, t\n    t += u\nr = t - u",
    "u = t * 2\nfor j in range(n):\n    w = t + u\n    u, t = t, w\n    t *= 2\nr = t - u",
    "u = t * 2\na, b = (t, u) if n else (u, t)\na += 1\nr = a * b",
    "r, u = t * 0, t * 0\nfor j in range(n):\n    r += u\n    t += 1\n    u = t",
    "a, b = t[:1], t[1:2]\na += b\nr = a * b",
    "pair = (t, t * 2)\nt += 1\nr = pair[1] + t",
]


@pytest.mark.parametrize(
    "body", [*SHARED, *THROUGH_SLICES, "r = t.T\nt += 1", "u = t.reshape(16)\nu += 1\nr = t"]
)
def test_another_name_for_a_tile_that_was_updated_in_place_is_refused(body):
    with pytest.raises(CompileError, match="another name"):
        lowered(on_tiles(body)._kernel, **{"x.ndim": 2})


@pytest.mark.parametrize(
    "body",
    [body.replace("bumped(t) + t", "t\ndouble(t)") for body in SHARED],
)
def test_another_name_for_a_vector_that_was_changed_in_place_is_refused(body):
    with pytest.raises(CompileError, match=r"another name|shares elements"):
        lowered(on_vectors(body))


@pytest.mark.only("debug")
@pytest.mark.parametrize("body", [*APART, "u = t.flatten()\nu += 1\nr = t + u.sum()"])
def test_updates_of_tiles_that_share_nothing_are_numpys(client, body):
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    right = types.SimpleNamespace()
    as_numpy(f"{body}\nright.r = r", t=x.copy(), n=3, right=right)
    on_tiles(body).configure(1, client=client)(x, 3)
    np.testing.assert_array_equal(x, np.broadcast_to(right.r, (4, 4)))


@pytest.mark.only("debug")
@pytest.mark.parametrize(
    "body",
    [
        *APART,
        *THROUGH_SLICES,
        "r = t[:2]\nt[1] = 5",
        "u = t[:2]\nu[1] = 5\nr = t",
        "t[:2] += t[2:]\nr = t",
    ],
)
def test_updates_of_vectors_that_share_nothing_are_numpys(client, body):
    x = floats(1, 2, 3, 4)
    (found,) = run(client, on_vectors(body), x, 3)
    as_numpy(f"{body}\nx[: len(r)] = r", t=x.copy(), n=3, x=x)
    np.testing.assert_array_equal(found, x)


def test_another_name_for_a_matrix_that_was_updated_in_place_is_refused():
    body = "m = cmma.fill((8, 8), 1.0)\nu = m.T\nm += 1\ncmma.store(x, 0, u, stride=8)"
    with pytest.raises(CompileError, match="another name"):
        kernel_of("x: Array[f32]", body).compile("ptx")


def test_units_that_choose_different_matrices_fault(client):
    body = "a, b = cmma.fill((8, 8), 1.0), cmma.fill((8, 8), 2.0)\n"
    body += "m = a if UNIT_POS < n else b\nif PLANE_POS == 0:\n    cmma.store(x, 0, m, stride=8)"
    kernel, x = kernel_of("x: Array[f32], n: int", body), np.zeros(64, np.float32)
    assert run(client, kernel, x, 0, dim=32)[0].tolist() == [2] * 64
    with pytest.raises(ValueError, match="choose alike"):
        run(client, kernel, x, 3, dim=32)


@pytest.mark.parametrize(
    "body",
    [
        "tile.store(x, tile.index(0) * 8, tile.ones(8))",
        "tile.store(x, (tile.index(0) << 3) + 8, tile.ones(8))",
        "for at in range(0, len(x), 8):\n    tile.store(x, at, tile.ones(8))",
        "for at in unroll(range(0, 32, 8)):\n    tile.store(x, at, tile.ones(8))",
        "at = 0\nwhile at < len(x):\n    tile.store(x, at, tile.ones(8))\n    at += 8",
        "tile.store(x, tile.index(0), tile.load(x, tile.index(0) * 8, 8) + 1)",
    ],
)
def test_an_offset_that_is_taken_for_a_tiles_index_faults(client, body):
    launch = kernel_of("x: Array[f32]", body, "tile.kernel").configure(4, client=client)
    with pytest.raises(IndexError, match=r"`x` \(the index counts tiles of 8, not items\)"):
        launch(np.zeros(32, np.float32))


@pytest.mark.parametrize(
    "body",
    [
        "tile.store(x, tile.index(0), tile.ones(4))",
        "for k in unroll(range(9)):\n"
        "    if tile.index(0) == 0:\n        tile.store(x, k, tile.ones(4))",
        "tile.store(x, tile.index(0), tile.load(x, 400, 4, padding=1))",
        "if tile.index(0) < 1:\n    for k in unroll(range(3)):\n"
        "        tile.store(x, tile.index(0) * 4 + k, tile.ones(4))",
    ],
)
def test_other_tiles_outside_a_tensor_are_dropped(client, body):
    x = np.zeros(10, np.float32)
    kernel_of("x: Array[f32]", body, "tile.kernel").configure(9, client=client)(x)
    assert x.tolist() == [1] * 10


def random_program(seed):
    pick = random.Random(seed).choice

    def statement(depth):
        a, b, c = (pick("tuw") for _ in range(3))
        if depth < 2 and pick([0, 0, 1]):
            opening = pick(
                ["for j in range(n):", "if n > j:", "if j % 2:", "while (j := j + 1) < n:"]
            )
            return [opening, *block(depth + 1)]
        return [
            pick(
                [
                    *(f"{a} += {b}", f"{a} -= 1", f"{a} = {b} + {c}", f"{a} = {b} * 2"),
                    *(f"{a} = {b}", f"{a}, {b} = {b}, {a}", f"{a} = {b} if j else {c}"),
                    *(f"{a} = {b}[::-1]", f"r = r + {a}"),
                ]
            )
        ]

    def block(depth):
        return [
            "    " * bool(depth) + line for _ in range(pick([2, 3])) for line in statement(depth)
        ]

    return "\n".join(["u, w, r, j = t + 1, t * 2, t * 0, 0", *block(0), f"r = r + {pick('tuw')}"])


@pytest.mark.only("debug")
@pytest.mark.parametrize("kind", ["vectors", "tiles"])
def test_random_updates_in_place_are_numpys_or_refused(client, kind):
    count, compared = int(os.environ.get("CUBEPY_ALIASING_PROGRAMS", "40")), 0
    for seed in range(count):
        body, x = random_program(seed), np.arange(16, dtype=np.float32).reshape(4, 4)
        if "while" in body and "for" in body:  # the one would reset the other's count
            body = body.replace("for j in", "for _ in")
        x, right = x if kind == "tiles" else x[1], types.SimpleNamespace()
        as_numpy(f"{body}\nright.r = r", t=x.copy(), n=3, right=right)
        try:
            if kind == "tiles":
                on_tiles(body).configure(1, client=client)(x, 3)
            else:
                on_vectors(body).launch(client, 1, 1, x, 3)
        except CompileError as error:
            assert "another name" in error.message, body
            continue
        compared += 1
        np.testing.assert_array_equal(x, right.r, body)
    assert compared > count / 2
