"""Random programs that share and change structs and lists mean what CPython means, or are refused.

CUBEPY_ALIASING_PROGRAMS sets how many are tried.
"""

import os
import random
import re

import pytest

from cubepy import CompileError
from tests.frontend.tools import agrees, define

HEAD = """\
@struct
class P:
    x: int
    y: int
    def bump(self, by):
        if by % 2:
            self.x += by
            return self
        self.y -= 1
        return self
@struct
class Pair:
    first: P
    second: P
def program(a, b):
    def pick(c, one, other):
        if c: return one
        return other
    def note(v):
        nonlocal n
        n = n * 3 % 101 + v
        return n
    a, b = int(a), int(b)
    p, q, r, n = P(a, 1), P(2, b), P(b, a), 0
    s, t, items, points = Pair(P(3, 4), P(a, 5)), (P(6, 7), a), [a, 1], [P(8, b), P(9, 9)]
"""
NAMED = ["p", "q", "r", "s.first", "s.second", "points[0]", "points[1]"]
RESULTS = [f"{point}.{field}" for point in [*NAMED, "t[0]"] for field in "xy"] + ["*items", "n"]


class Writer:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.pick = self.chance.choice

    def number(self):
        field = f"{self.pick(NAMED)}.{self.pick('xy')}"
        return self.pick(
            [field, field, "a", "b", "n", "3", "t[1]", "items[b & 1]", f"note({field})"]
        )

    def test(self):
        return f"({self.number()} + a) % {self.pick('23')} == 0"

    def point(self):
        return self.pick(
            [
                *[f"P({self.number()}, {self.number()})"] * 3,
                *(self.pick(NAMED), self.pick(NAMED), "t[0]", "points[a & 1]"),
                f"copy.copy({self.pick(NAMED)})",
                f"{self.pick(NAMED)}.bump({self.number()})",
                f"pick({self.test()}, {self.pick(NAMED)}, P(1, {self.number()}))",
            ]
        )

    def statement(self, depth, in_loop):
        if depth < 3 and self.chance.random() < 0.4:
            loops = ["for _ in range(b):", "for _ in unroll(range(2)):", "for r in points:"]
            opening = self.pick([*loops, *[f"if {self.test()}:"] * 3])
            lines = [opening, *self.block(depth + 1, in_loop or opening in loops)]
            return lines + ["else:", *self.block(depth + 1, in_loop)] * self.pick([0, 0, 1])
        change = f"{self.pick(NAMED)}.{self.pick('xy')} {self.pick(['=', '+='])} {self.number()}"
        return [
            self.pick(
                [
                    *[change, f"{self.pick(NAMED)} = {self.point()}"] * 3,
                    f"{self.point()}.bump({self.number()})",
                    f"items[{self.pick(['0', 'a & 1'])}] += {self.number()}",
                    f"t = ({self.point()}, {self.number()})",
                    f"s = Pair({self.point()}, {self.point()})",
                    f"points = [{self.point()}, {self.point()}]",
                    self.pick(["p, q = q, p", "items = [items[1], n]", "points.reverse()"]),
                    *[f"if {self.test()}: {self.pick(['break', 'continue'])}"] * 2 * in_loop,
                ]
            )
        ]

    def block(self, depth, in_loop):
        count = self.pick([1, 2, 3] if depth else [2, 3, 4])
        return ["    " + line for _ in range(count) for line in self.statement(depth, in_loop)]

    def program(self):
        # Only what is read matters, so some of the results must do with fewer refusals.
        results = self.chance.sample(RESULTS, self.pick([4, len(RESULTS)]))
        return HEAD + "\n".join([*self.block(0, False), f"    return {', '.join(results)}\n"])


REFUSALS = re.compile("through another name|length and order")
ROWS = [(a, b) for a in range(4) for b in range(4)]


@pytest.mark.only("debug")
def test_aliasing_is_pythons_or_refused(client):
    count, compared = int(os.environ.get("CUBEPY_ALIASING_PROGRAMS", "60")), 0
    for seed in range(count):
        source = Writer(seed).program()
        try:
            agrees(client, define(source)["program"], ROWS)
            compared += 1
        except CompileError as error:
            assert REFUSALS.search(error.message), source
        except AssertionError as error:
            error.add_note(source)
            raise
    assert compared > count / 3
