"""A variable that starts as a Python number has one type, however its loop is spelt."""

import warnings

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, Tensor, bf16, cube, f16, f32, tile, u8, u32, unroll
from tests.frontend.tools import define
from tests.tools import run

# Each leaves `START + x[0] + x[1] + x[2]` in `s`.
SPELLINGS = [
    "s = START\nfor j in range(len(x)): s += x[j]",
    "s = START\nfor j in unroll(range(3)): s += x[j]",
    "s = START\nfor j in unroll(range(3)): s = x[j] + s",
    "s = START\nfor v in (x[0], x[1], x[2]): s = plus(s, v)",
    "s = START\nfor v in x:\n    t = s + v\n    s = t",
    "s = START\nfor v in vector(x[0], x[1], x[2]):\n    t = s + v\n    s = t",
    "s = START\nfor j in unroll(range(3)):\n    if x[j] > 0: s += x[j]",
    "s, j = START, 0\nwhile j < 3: s, j = s + x[j], j + 1",
    "s = START\ns += x[0]\nfor j in range(1, len(x)): s += x[j]",
    "s = START\nfor j in unroll(range(3)):\n    for k in range(j, j + 1): s += x[k]",
    "s = [START, 1]\nfor j in unroll(range(3)): s[0] += x[j]\ns = s[0]",
    "s = (START, 1)\nfor j in unroll(range(3)): s = (s[0] + x[j], 1)\ns = s[0]",
    "s = vector(START, START)\nfor j in unroll(range(3)): s += vector(x[j], x[j])\ns = s.y",
    "s, seen = START, []\nfor j in unroll(range(3)):\n    t = s + x[j]\n    seen.append(t)\n"
    "    s = t\n_, _, s = seen",
    "s = START\n(s := s + x[0]), (s := s + x[1]), (s := s + x[2])",
    "s = START\nsums = [s := s + x[j] for j in range(3)]\ns = sums[-1]",
    "s = START\ntop = max((s := s + v) for v in x)\ns = top",
    "s = sum((x[j] for j in range(3)), START)",
    "s = sum([x[j] for j in range(3)], START)",
    "s = sum((x[j] for j in range(len(x))), START)",
    "s = sum((x[0], x[1], x[2]), START)",
    "s = sum(x, START)",
    "s = sum((vector(x[j], x[j]) for j in range(3)), START).x",
    "s = functools.reduce(plus, [x[0], x[1], x[2]], START)",
]


@pytest.mark.parametrize(
    ("dtype", "start", "items"),
    [(u8, 0, [200] * 3), (u8, 1000, [200] * 3), (f16, 0, [2048, 1, 1]), (bf16, 1.0, [256, 1, 1])],
    ids=str,
)
def test_every_spelling_of_a_sum_is_wide(client, dtype, start, items):
    lines = [f"{text}\nout[{n}] = s" for n, text in enumerate(SPELLINGS)]
    body = "\n".join(lines).replace("\n", "\n    ")
    source = f"@cube(launch=True)\ndef kernel(x: Array, out: Array[f32]):\n    {body}"
    kernel = define(source, START=start, plus=cube(lambda a, b: a + b))["kernel"]
    _, out = run(client, kernel, np.array(items, dtype), np.zeros(len(lines), np.float32))
    assert dict(zip(SPELLINGS, out.tolist(), strict=True)) == dict.fromkeys(
        SPELLINGS, start + sum(items)
    )


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_products_are_summed_unrounded_in_f32(client, dtype):
    @cube(launch=True)
    def kernel(w: Array[F], x: Array[F], out: Array[f32]):
        acc, narrow, rounded = 0.0, F(0.0), 0.0
        for i in range(len(x)):
            acc += w[i] * x[i]
            narrow += w[i] * x[i]
            rounded += F(w[i] * x[i])
        out[0], out[1], out[2] = acc, narrow, rounded
        out[3] = sum(v**2 for v in x)

    ones = np.ones(4096 if client.name != "debug:0" else 300, dtype)
    out = run(client, kernel, ones, ones, np.zeros(4, np.float32))[2]
    assert out.tolist() == [
        len(ones),
        min(len(ones), 2048 if dtype is f16 else 256),
        *[len(ones)] * 2,
    ]
    x = np.array([255], dtype)
    out = run(client, kernel, x, x, np.zeros(4, np.float32))[2]
    assert out.tolist() == [65025, float(x[0] * x[0]), float(x[0] * x[0]), 65025]


def test_what_does_not_accumulate_keeps_its_type(client):
    @cube(launch=True)
    def kernel(h: Array[f16], b: Array[u8], words: Array[u32]):
        top, last, k, digest = -np.inf, 0, 0, 5381
        for v in h:
            top = max(top, v)
        for j in unroll(range(2)):
            last, k = b[j], k + 1
            digest = digest * 33 + words[j]
        assert (top.dtype, last.dtype, digest.dtype) == (f16, u8, u32)
        words[0] = digest
        words[1] = {2: 7}[k]

    with warnings.catch_warnings(action="ignore"):
        words = run(client, kernel, np.ones(2, f16), np.ones(2, u8), np.full(2, 2**31 + 1, u32))[2]
    assert words.tolist() == [((5381 * 33 + 2**31 + 1) * 33 + 2**31 + 1) % 2**32, 7]


def test_a_wide_sum_passes_for_the_type_of_its_terms(client):
    @cube
    def plus(a: F, total: F) -> F:
        return a + total

    @cube
    def put(x: Array[F], value: F):
        x[0] = value

    @cube(launch=True)
    def kernel(x: Array[F]):
        acc = 0.0
        for v in x:
            acc = plus(v, acc)
        put(x, acc)

    assert run(client, kernel, np.float16([2048, 1, 1]))[0][0] == 2050


def test_a_sum_of_tiles(client):
    @tile.kernel
    def kernel(x: Tensor[f16], out: Tensor[f32]):
        acc, unrolled = tile.zeros(4), 0
        for k in range(tile.num_tiles(x, 0, 4)):
            acc += tile.load(x, (k,), (4,))
        for k in unroll(range(3)):
            unrolled += tile.load(x, (k,), (4,))
        tile.store(out, (0,), acc)
        tile.store(out, (1,), unrolled)

    out = np.zeros(8, np.float32)
    kernel.configure(1, client=client)(np.repeat(np.float16([2048, 1, 1]), 4), out)
    assert out.tolist() == [2050] * 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x[0] | x[1] << 8", r"(?s)shifts every bit out of u8.*u32\(x\) << 8"),
        ("sum(x[j] << 8 * j for j in range(2))", "shifts every bit out of u8"),
        ("vector(x[0], x[1]) << 9", "shifts every bit out of u8"),
        ("ABSOLUTE_POS << 64", "shifts every bit out of int"),
        ("x[0] >> -1", "negative shift count"),
    ],
)
def test_a_shift_that_loses_every_bit_is_refused(text, message):
    kernel = define(f"@cube(launch=True)\ndef kernel(x: Array[u8]):\n    {text}")["kernel"]
    with pytest.raises(cubepy.CompileError, match=message) as caught:
        run(cubepy.client("debug"), kernel, np.ones(2, u8))
    assert caught.value.line == 3


@cube(launch=True)
def grey(rgb: Tensor[u8], out: Array[u8]):
    if ABSOLUTE_POS != 1:
        r, g, b = rgb[ABSOLUTE_POS]
        out[ABSOLUTE_POS] = (r + g + b) // 3


def test_the_debugger_warns_where_numpy_does():
    client, out = cubepy.client("debug"), np.zeros(2, u8)
    with warnings.catch_warnings(action="error"):
        grey.launch(client, 1, 2, np.uint8([[85] * 3, [200] * 3]), out)
        with pytest.raises(RuntimeWarning):
            grey.launch(client, 1, 2, np.full((2, 3), 200, u8), out)
    with pytest.warns(RuntimeWarning, match="overflow encountered in scalar add") as caught:
        grey.launch(client, 1, 2, np.full((2, 3), 200, u8), out)
    assert (out[0], caught[0].filename) == (29, __file__)
    assert caught[0].lineno == grey._location.line + 4
