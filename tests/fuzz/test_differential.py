"""The fuzzer's share of the suite, and proof that it can fail."""

import re
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import cubepy
from cubepy.codegen.ptx.warpgroups import WARPGROUP_OPS
from cubepy.compiler import driver, pipeline
from cubepy.ir import folding
from cubepy.ir.ops import OPS
from tests.fuzz import edges, harness, oracle, programs
from tests.fuzz.cases import NUMPY, Case, View
from tests.tools import python

SEEDS = range(300)
GROUPS = 6
SHAPES = 24


def check(family, seeds, client):
    counts = Counter()
    for seed in seeds:
        judge = harness.Judge(family, harness.FAMILIES[family](seed), counts)
        for _, variant in harness.schedule(seed, [client]):
            failure = judge(client, variant)
            command = f"python -m tests.fuzz --family {family} --seeds {seed}"
            assert not failure, f"{failure.kind}: {failure.details}\nto shrink it: {command}"
    return counts


@pytest.mark.parametrize("group", range(GROUPS))
def test_random_kernels_match_python(client, group):
    """`debug` runs every seed. Compiling is dear, so each other client takes its own sixth."""
    seeds = SEEDS[group::GROUPS]
    share = {"cpu": 0, "wgpu": 1, "cuda": 2, "vulkan": 3}.get(client.name.partition(":")[0])
    check("language", seeds if share is None else seeds[share::6], client)


def test_random_promotions_match_python(client):
    check(
        "promotions",
        {"debug": range(40), "cpu": range(4)}.get(client.name[:-2], range(4, 8)),
        client,
    )


def test_random_complex_numbers_and_8_bit_floats_match_numpy(client):
    seeds = {"debug": range(12), "cpu": [12]}.get(client.name[:-2], [13])
    check("number_types", seeds, client)


def test_random_idioms_match_python(client):
    seeds = {"debug": range(30), "cpu": range(30, 32)}.get(client.name[:-2], range(32, 34))
    counts = check("idioms", seeds, client)
    assert counts["refused, as sure to fail where it is reached"] <= len(seeds) // 10


def test_some_pairs_of_operations_on_edge_values(client):
    first, step = {"debug": (0, 47), "cpu": (10, 313)}.get(client.name[:-2], (30, 313))
    check("edges", range(first, edges.KERNELS, step), client)


@pytest.mark.only("vulkan")
def test_integer_operations_that_nvidias_driver_gets_wrong(client):
    inner = [("i8", "abs(x)"), ("i32", "abs(x)"), ("i16", "count_ones(x)")]
    check("edges", map(edges.GRID.index, inner), client)


@pytest.mark.large
@pytest.mark.parametrize("group", range(8))
def test_all_pairs_of_operations_on_edge_values(client, group):
    check("edges", range(group, edges.KERNELS, 8), client)


@pytest.mark.only("cuda", "vulkan", "wgpu")
def test_kernels_that_nvidias_drivers_have_got_wrong(client):
    if not client.properties.is_gpu:
        pytest.skip("needs a GPU")
    check("language", [30002, 30144, 30274, 30879, 32503, 33699, 37132, 61652, 62526], client)
    check("shapes", [1200], client)


def test_random_array_expressions_match_numpy(client):
    check("views", {"debug": range(12), "cpu": [12]}.get(client.name[:-2], [13]), client)


def test_random_programs_on_matrices_match_numpy(client):
    check("matrices", {"debug": range(12), "cpu": [12]}.get(client.name[:-2], [13]), client)


def test_random_tile_kernels_match_numpy(client):
    check(
        "tiles", {"debug": range(60), "cpu": range(4)}.get(client.name[:-2], range(8, 16)), client
    )


@pytest.mark.without("debug")
def test_rewrites_change_no_bit(client, pytestconfig):
    """It takes at least a third of the seeds, and then goes on until these have all been made."""
    missing = {"unroll and jam", "compile for sizes", "aggregate atomics"}
    if client.name.startswith("cpu"):
        missing = {"fill the SIMD lanes", "unroll and jam", "combine atomics"}
    least = SHAPES if pytestconfig.getoption("--large") else SHAPES // 3
    for seed in range(SHAPES):
        if missing or seed < least:
            missing -= {name.partition(" fired ")[2] for name in check("shapes", [seed], client)}
    assert not missing


def test_schedules_change_no_bit_of_a_loop_nest(interpreter):
    counts = check("nests", range(27), interpreter)
    fired = {name.partition(" fired ")[2] for name in counts}
    assert fired >= {"unroll and jam", "stage loops", "compile for sizes"}


@pytest.mark.without("debug")
def test_loop_nests_on_a_device(client):
    check("nests", range(27, 32), client)


@pytest.mark.large
@pytest.mark.parametrize("group", range(8))
def test_many_loop_nests(gpu, group):
    check("nests", range(100 + group, 900, 8), gpu)


# What passes make, and what `fuzz.gradients` covers; and what has no one right result.
_MADE_BY_PASSES = r"approx_.*|masked_.*|truncate|opaque|fence|copy_async|\w+_copies|address"
_MADE_BY_PASSES += r"|opaque_bits|pack|pack_halves|cast_finite|dot4|mma|load_matrices"
_MADE_BY_PASSES += "|" + "|".join(WARPGROUP_OPS)
_MADE_BY_PASSES += r"|stop_gradient|rule_input|custom_rule|derivative|chain|(un)?logged|observed"
_MADE_BY_PASSES += r"|tie_slope|refusable"
_UNDETERMINED = r"print|breakpoint|inline_ptx|set_condition"


def test_the_seeds_reach_every_operation_and_type():
    wanted = {name for name in OPS if not re.fullmatch(f"{_MADE_BY_PASSES}|{_UNDETERMINED}", name)}
    for name, kinds in {
        "atomic": "add min max and or xor swap load cas",
        "plane_reduce": "add mul min max and or",
        "plane_scan": "add mul",
        "barrier": "plane cube storage",
    }.items():
        wanted.update(f"{name} {kind}" for kind in kinds.split())
    client, reached, types = cubepy.client("debug"), set(), set()
    with mock.patch.object(pipeline, "lower_tiles", wraps=pipeline.lower_tiles) as spy:
        check("tiles", range(20), client)
    reached.update(op.name for call in spy.call_args_list for op in call.args[0].walk())
    for seed in SEEDS:
        launcher, _, arguments = harness.prepare(
            programs.generate(seed), client, harness.Variant(True, True)
        )
        function, _ = driver.lower(launcher._dispatcher.request(launcher, arguments)[1])
        for op in function.walk():
            reached |= {op.name, f"{op.name} {op.attrs.get('kind') or op.attrs.get('scope')}"}
            types.update(str(value.type) for value in op.results)
        if reached >= wanted and types >= set(NUMPY) - {"int"}:
            break
    assert sorted(wanted - reached) == []
    assert types == set(NUMPY) - {"int"}


def test_the_oracle_needs_nothing_of_cubepy():
    done = python(
        "-c",
        "import sys; sys.modules['cubepy'] = None\n"
        "from tests.fuzz import oracle, programs, promotions, tile_oracle, tiles\n"
        "for seed in range(10): oracle.run(programs.generate(seed), 8)\n"
        "for seed in range(10): oracle.run(promotions.generate(seed), 8)\n"
        "for seed in range(10): tile_oracle.run(tiles.generate(seed))",
    )
    assert done.returncode == 0, done.stderr


def test_the_oracle_keeps_planes_together_in_loops():
    source = """def kernel(out):
    for j in range(2):
        if UNIT_POS % 2 == j:
            out[UNIT_POS] = plane_sum(UNIT_POS)
    if UNIT_POS == 5:
        return
    out[UNIT_POS] += 100 * plane_max(UNIT_POS)
"""
    case = Case(source, (1,), (6,), {"out": np.zeros(6, np.int32)}, [View("out")])
    assert oracle.run(case, 4)[0]["out"].tolist() == [302, 304, 302, 304, 404, 5]


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE", "0")
    monkeypatch.setitem(folding.RULES, "xor", lambda b, dtype, x, y: b.op("or", x, y))
    client, variant = cubepy.client("debug"), harness.VARIANTS[0]
    for seed in SEEDS:
        if failure := harness.Judge("language", programs.generate(seed))(client, variant):
            break
    assert failure.kind == "wrong result"
    small, _ = harness.shrink("language", seed, client, variant, failure)
    assert "^" in small.source
    assert len(small.source) < len(programs.generate(seed).source) / 2


def test_a_planted_fault_in_complex_arithmetic_is_found(monkeypatch):
    monkeypatch.setenv("CUBEPY_CACHE", "0")
    monkeypatch.setitem(folding.RULES, "neg", lambda b, dtype, x: b.op("sub", 0, x))  # loses -0.0
    with pytest.raises(AssertionError, match="wrong result"):
        check("number_types", range(12), cubepy.client("debug"))


def test_floats_are_compared_by_their_bits_or_in_ulps():
    expected = np.array([1, 1, 0, np.nan, np.inf, 1], np.float32)
    found = np.array([1 + 5 * 2**-23, 1 + 6 * 2**-23, -0.0, np.nan, 3e38, np.nan], np.float32)
    assert harness.differences(expected, found).tolist() == [1, 1, 1, 0, 1, 1]
    assert harness.differences(expected, found, 5).tolist() == [0, 1, 0, 0, 1, 1]


def test_the_command_outlives_a_crash(tmp_path):
    script = tmp_path / "crashing.py"
    script.write_text(
        "import os\n"
        "from tests.fuzz import harness, runner\n"
        "plain = harness.FAMILIES['language']\n"
        "harness.FAMILIES['language'] = lambda seed: os._exit(9) if seed == 1 else plain(seed)\n"
        "if __name__ == '__main__':\n"
        "    runner.main()\n"
    )
    done = python(script, "--seeds", "0:3", "--clients", "debug")
    assert done.returncode == 1
    assert "CRASH (exit code 9) at seed 1" in done.stdout
    assert re.search(r"^3 kernels on debug in \d+ s; 1 failed 1$", done.stdout, re.MULTILINE)
