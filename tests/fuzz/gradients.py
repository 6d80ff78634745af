"""Differentiates random kernels, and compares with an oracle that runs their Python in CPython.

python -m tests.fuzz.gradients --seeds 0:1000 --client debug --jobs 4 --kinds program nest
"""

import argparse
import collections
import functools
import linecache
import multiprocessing
import sys
import traceback
import types
from unittest import mock

import numpy as np

import cubepy
from tests.fuzz import differences, duals
from tests.fuzz.gradient_algebra import Algebra, Cooperation, Tiles
from tests.fuzz.gradient_programs import Nest, Program

KINDS = {kind.__name__.lower(): kind for kind in (Program, Nest, Algebra, Cooperation, Tiles)}
HEADER = """import math
from cubepy import *
from cubepy import kernels
REAL, COMPLEX = {}
"""


def trial(seed, client_name, kinds=tuple(KINDS)):
    """`right`, `refused`, `wrong` or `failed`, with details; or `unsure`, if the oracle is."""
    client = cubepy.client(client_name)
    is_wide = "f64" in client.properties.types and seed // len(kinds) % 4 < 3
    writer, numbers = KINDS[kinds[seed % len(kinds)]](seed), np.random.default_rng(seed)
    source = HEADER.format("f64, c128" if is_wide else "f32, c64") + writer.write() + "\n"
    dtype = np.float64 if is_wide else np.float32
    arrays = writer.arrays(lambda *shape: numbers.uniform(0.3, 1.5, shape).astype(dtype))
    file, names = f"<gradient {seed}>", {"__name__": "fuzzed"}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    compare = _with_duals if isinstance(writer, Program | Nest) else _with_differences
    try:
        exec(compile(source, file, "exec"), names)
        difference = compare(source, names["program"], arrays, client, seed, is_wide)
    except cubepy.GradientError as error:
        return "refused", f"{source}{error}"
    except Exception:
        return "failed", source + traceback.format_exc()
    if difference is None:
        return "unsure", ""
    return ("wrong", source + difference) if difference else ("right", "")


def _with_duals(source, program, arrays, client, seed, is_wide):
    """How the gradients differ, as text; or None if the oracle is unsure."""

    def weights(shape):
        return np.random.default_rng(seed).uniform(-1, 1, shape)

    def reference(rounding):
        with np.errstate(all="ignore"), mock.patch.object(duals.Margin, "rounding", rounding):
            target, slopes = duals.reference(program, arrays, weights(value.shape))
        return [target, *slopes]

    value, found = duals.taped(program, arrays, client, weights, seed % 10 > 1)
    tolerance, margin = 1e-7 if is_wide else 2e-3, duals.Margin
    try:
        expected = reference(0.0)
        # Near a jump, or where errors grow large, two right computations may disagree.
        if margin.least < tolerance or not margin.largest < (1e5 if is_wide else 300):
            return None
        difference = _difference([value, *found], expected, tolerance)
        # A chaotic loop does so even where no source feeds it, and so no slope shows it.
        rounding = float(np.finfo(value.dtype).eps)
        is_chaotic = difference and _difference(reference(rounding), expected, tolerance / 2)
    except (OverflowError, ValueError):
        return None
    return None if is_chaotic else difference


def _launch(kernel, cubes, units=None):
    return kernel[cubes, units] if units else kernel[cubes]


def _with_differences(source, program, arrays, client, seed, is_wide):
    """The same, for the slope along one random direction in each source."""
    tensors, numbers = list(map(client.array, arrays)), np.random.default_rng(seed)
    with cubepy.Tape() as tape:
        run = types.SimpleNamespace(launch=_launch, checkpoint=tape.checkpoint)
        target = program(run, *tensors)
    value, floats = target.numpy(), differences.as_floats
    weights = numbers.uniform(-1, 1, floats(value).size).astype(floats(value).dtype)
    found = tape.gradient(target, tensors, weights.view(value.dtype).reshape(value.shape))
    directions = [numbers.uniform(-1, 1, floats(x).size) for x in arrays]
    slopes = [floats(x.numpy()) @ along for x, along in zip(found, directions, strict=True)]
    with np.errstate(all="ignore"):
        expected, right = differences.reference(
            source, [*map(_widened, arrays)], weights, directions
        )
    if None in right or not np.abs(right).max() < 300:
        return None
    return _difference([floats(value), slopes], [expected, right], 1e-5 if is_wide else 2e-3)


def _widened(array):
    if not (names := array.dtype.names):
        return array.astype(np.result_type(array, np.float64))
    return array.astype([(name, np.float64, array.dtype[name].shape) for name in names])


def _difference(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        if not np.allclose(a, b, tolerance, tolerance * max(np.abs(b).max(), 1)):
            return f"found:\n{a}\nexpected:\n{b}"
    return ""


def _numbered_trial(client_name, kinds, seed):
    return seed, *trial(seed, client_name, kinds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:100", help="start:stop, or start:stop:step")
    parser.add_argument("--client", default="debug")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=[*KINDS], help="taken in turn")
    parser.add_argument("--log", type=argparse.FileType("a"), help="gets each seed's outcome")
    options = parser.parse_args()
    seeds, counts = range(*map(int, options.seeds.split(":"))), collections.Counter()
    run = functools.partial(_numbered_trial, options.client, options.kinds)
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=300) as pool:
        for seed, outcome, details in pool.imap_unordered(run, seeds):
            counts[outcome] += 1
            if options.log:
                kind = options.kinds[seed % len(options.kinds)]
                print("seed", seed, options.client, outcome, kind, file=options.log, flush=True)
            if details:
                print(f"seed {seed}: {outcome}\n{details}", flush=True)
            if counts.total() % 250 == 0 or counts.total() == len(seeds):
                print(dict(counts), flush=True)
    return int(bool(counts["wrong"] or counts["failed"]))


if __name__ == "__main__":
    sys.exit(main())
