"""Runs a case through cubepy, and judges the result."""

import contextlib
import functools
import linecache
import math
import random
import re
import traceback
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import cubepy
from cubepy.codegen.targets import ptx_target
from cubepy.compiler.pipeline import SCHEDULER_FAILED, Passes
from cubepy.runtime.debug.client import rewriting_client
from tests import schedules
from tests.fuzz import (
    edges,
    idioms,
    matrices,
    nests,
    number_types,
    oracle,
    programs,
    promotions,
    shapes,
    tile_oracle,
    tiles,
    views,
)

ULPS = 5  # for the `near_` outputs: the library's 4, and 1 for the oracle's own rounding
FAULTS = (*oracle.FAULTS, *idioms.FAULTS)
FAMILIES = {"language": programs.generate, "shapes": shapes.generate, "tiles": tiles.generate}
FAMILIES |= {"promotions": promotions.generate, "edges": edges.generate, "nests": nests.generate}
FAMILIES |= {"number_types": number_types.generate, "views": views.generate}
FAMILIES |= {"matrices": matrices.generate, "idioms": idioms.generate}


class Variant(NamedTuple):
    optimize: bool
    checked: bool

    def __str__(self):
        return f"optimize={self.optimize} checked={self.checked}"


VARIANTS = [Variant(optimize, checked) for optimize in (True, False) for checked in (True, False)]


class Failure(NamedTuple):
    kind: str  # stays the same while the case shrinks
    details: str


def open_client(name):
    """`as-cuda` interprets what the optimiser makes for a GPU, with the debugger's detectors."""
    if name != "as-cuda":
        return cubepy.client(name)
    client = rewriting_client(ptx_target("sm_90"))
    client.name = name
    return client


def load(case, optimize=True):
    filename = "<fuzz>"
    linecache.cache[filename] = (0, None, case.source.splitlines(keepends=True), filename)
    names = {name: getattr(cubepy, name) for name in cubepy.__all__} | {
        "__name__": __name__,
        "math": math,
        "np": np,
        "table": lambda items, item: np.array(items, bool if item is bool else item.dtype),
        "kernel_options": functools.partial(cubepy.cube, launch_unchecked=True, optimize=optimize),
    }
    exec(compile(case.source, filename, "exec"), names)
    return names["kernel"]


def prepare(case, client, variant):
    """A launcher, the tensors by name, and the launch's arguments."""
    kernel = load(case, variant.optimize)
    options = {"client": client, "checked": variant.checked}
    if case.tiled:
        launcher = kernel.configure(case.count, **options)
    elif case.dim:
        launcher = kernel.configure(case.count, case.dim, **options)
    else:
        launcher = kernel.forall(case.count, **options)
    tensors = {name: client.array(array) for name, array in case.arrays.items()}
    return launcher, tensors, case.bind(tensors)


def execute(case, client, variant):
    """The arrays after the launch, or the class of the fault that it raised."""
    launcher, tensors, arguments = prepare(case, client, variant)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "overflow encountered in scalar")
            warnings.filterwarnings("error", f".*{SCHEDULER_FAILED}")
            launcher(*arguments)
            client.sync()
    except FAULTS as fault:
        if not isinstance(fault, cubepy.CubeError):
            raise
        return next(kind for kind in FAULTS if isinstance(fault, kind))
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    return arrays | {name: np.sort(x) for name, x in arrays.items() if name.startswith("unordered")}


@functools.cache
def plane_width(client):
    @cubepy.cube(launch=True)
    def measure(out: cubepy.Array[cubepy.i32]):
        out[0] = cubepy.PLANE_DIM

    out = np.zeros(1, np.int32)
    measure.launch(client, 1, 64, out)
    return int(out[0])


@functools.cache
def flushes_subnormals(client, dtype=np.float32):
    @cubepy.cube(launch=True)
    def scale(x: cubepy.Array[cubepy.F]):
        x[0] *= x[1]

    scale.launch(client, 1, 1, x := np.array([np.finfo(dtype).tiny, 0.5], dtype))
    return not x[0]


def differences(expected, found, ulps=0):
    """Where two arrays differ. All NaNs are alike; with no `ulps`, zeros keep their sign."""
    if expected.dtype.kind in "biu":
        return expected != found
    if expected.dtype.kind == "c":  # the error of either part is measured against the whole
        allowed = 2 * ulps * np.finfo(expected.dtype).eps * abs(expected)
        differs = differences(expected.real, found.real) | differences(expected.imag, found.imag)
        return differs & ~(abs(expected - found) < allowed)
    with np.errstate(all="ignore"):
        a, b = expected.astype(np.float64), found.astype(np.float64)
        same = (a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)
        if ulps:
            info = ml_dtypes.finfo(expected.dtype)
            exponent = np.frexp(np.maximum(abs(a), float(info.smallest_normal)))[1]
            same |= np.isfinite(a) & (abs(a - b) <= np.ldexp(ulps * float(info.eps), exponent - 1))
    return ~same


def compare(expected, faults, found):
    if not isinstance(found, dict):
        return None if found in faults else Failure("false fault", f"raised {found.__name__}")
    if faults:
        return Failure("missed fault", f"expected {sorted(kind.__name__ for kind in faults)}")
    for name, array in expected.items():
        wrong = np.argwhere(differences(array, found[name], ULPS * name.startswith("near_")))
        if len(wrong):
            shown = [
                f"{name}{at.tolist()} is {found[name][*at]!r}, not {array[*at]!r}"
                for at in wrong[:3]
            ]
            return Failure("wrong result", f"{len(wrong)} items; {'; '.join(shown)}")
    return None


class Judge:
    """Judges one case, on any client and in any variant."""

    def __init__(self, family, case, counts=None):
        self.family, self.case = family, case
        self.counts = Counter() if counts is None else counts
        self.forced = []  # the schedules of the last launch
        self._oracle = functools.cache(
            functools.partial(case.oracle or (tile_oracle if case.tiled else oracle).run, case)
        )

    def __call__(self, client, variant):
        try:
            if self.family in ("shapes", "nests"):
                return self._against_plain(client, variant)
            return self._against_oracle(client, variant)
        except Exception as error:
            if isinstance(error, cubepy.FeatureNotSupported) and "atomic_cas" in str(error):
                self.counts[f"{client.name} skipped for atomic_cas"] += 1
                return None
            lacking = getattr(error, "api", "")
            if lacking == "buffers" or (lacking == "f64" and "f64" not in client.properties.types):
                self.counts[f"{client.name} skipped for {lacking}"] += 1
                return None
            if self.family == "idioms" and idioms.is_sure_to_fail(error):
                self.counts["refused, as sure to fail where it is reached"] += 1
                return None
            if self.family == "matrices" and re.search(matrices.REFUSALS, str(error)):
                self.counts["refused for an alias"] += 1
                return None
            if SCHEDULER_FAILED in str(error):
                error = error.__context__
            last = traceback.extract_tb(error.__traceback__)[-1]
            headline = re.sub(r"\d+", "#", str(error).partition("\n")[0][:60])
            frames = 0 if isinstance(error, cubepy.CubeError) else -4
            details = "".join(traceback.format_exception(error, limit=frames))
            return Failure(f"{type(error).__name__} in {last.name}: {headline}", details)

    def _against_oracle(self, client, variant):
        uses_planes = "plane" in self.case.source.lower()
        expected, faults, subnormal = self._oracle(plane_width(client) if uses_planes else 1)
        adds = re.search(r"atomic_(add|sub)\(\w+_f32", self.case.source)
        if subnormal and (flushes_subnormals(client) or (adds and client.properties.is_gpu)):
            self.counts[f"{client.name} skipped for a subnormal f32"] += 1
            return None
        variant = variant._replace(optimize=variant.optimize or self.case.tiled)  # no such option
        if faults:  # unchecked, it has no meaning
            variant = variant._replace(checked=True)
            self.counts["launches that must fault"] += 1
        self.counts[f"{client.name} {variant}"] += 1
        with self._scheduling(client, variant):
            return compare(expected, faults, execute(self.case, client, variant))

    def _against_plain(self, client, variant):
        plain = execute(self.case, client, Variant(optimize=False, checked=True))
        faults = set() if isinstance(plain, dict) else {plain}
        variant = Variant(optimize=True, checked=variant.checked or bool(faults))
        self.counts[f"{client.name} {variant}"] += 1
        with self._scheduling(client, variant):
            failure = compare(plain, faults, execute(self.case, client, variant))
        return failure and failure._replace(details=f"under {self.forced}\n{failure.details}")

    @contextlib.contextmanager
    def _scheduling(self, client, variant):
        """Forces a schedule on a GPU's kernel, and counts the transforms that it gets.

        The choice follows from the launch and not from the source, so it survives shrinking.
        """
        sizes = [array.shape for array in self.case.arrays.values()]
        rng = random.Random(f"{self.case.count} {sizes} {client.name} {variant}")
        pick = schedules.at_random(rng, threads=rng.choice((64, 128, 256, 1024)))
        if client.properties.is_gpu or client.name == "as-cuda":  # others are slow on large code
            large = schedules.at_random(rng, threads=1024, operations=4500)
            pick = rng.choice([pick] * 6 + [large, schedules.the_models_best])
        spy = mock.patch.object(Passes, "rewritten", autospec=True, side_effect=Passes.rewritten)
        with schedules.forcing(pick) as self.forced, spy as rewritten:
            yield
        notes = [note for call in rewritten.call_args_list for note in call.args[2]]
        self.counts.update({f"{client.name} fired {n.rewrite}" for n in notes if n.fired})


def shrink(family, seed, client, variant, failure, most=200):
    """The smallest case found that fails in the same way, and its failure."""
    generate, cuts = FAMILIES[family], {}
    case = generate(seed)
    for ways_tried in (1, 99, 1):  # the second frees definitions for the third to remove
        tried = set()
        while len(tried) < most:
            options = ((n, way) for n, ways in case.nodes for way in range(min(ways, ways_tried)))
            if not (cut := next((option for option in options if option not in tried), None)):
                break
            tried.add(cut)
            smaller = generate(seed, cuts | dict([cut]))
            again = smaller.source != case.source and Judge(family, smaller)(client, variant)
            if again and again.kind == failure.kind:
                cuts, case, failure = cuts | dict([cut]), smaller, again
    return case, failure


def schedule(seed, clients, all_variants=False):
    """By default the variants take turns, seed by seed."""
    for client in clients:
        turn = seed + sum(client.name.encode())
        for variant in VARIANTS if all_variants else [VARIANTS[turn % len(VARIANTS)]]:
            yield client, variant
