"""`export --target wgsl`, its ES module and the example page, in Deno and headless Chromium."""

import functools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cubepy
from cubepy import UNIT_POS, Array, cube, f32, f64, shared, sync_cube
from cubepy.cli import main
from tests.codegen.wgsl import kernels
from tests.tools import ROOT
from tests.web.hosts import ScriptError, host

FILE = Path(kernels.__file__)
VALUES = ["-D", "x.ndim=2", "-D", "z.shape=(4,8)", "-D", "n=100", "-D", "n=3"]
LOAD = 'const gpu = await (await import("./cubepy.mjs")).load(), { kernels } = gpu;\n'


def command(*args):
    done = CliRunner().invoke(main, [*map(str, args)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aot")
    command("export", FILE, "-o", folder, "--target", "wgsl", "--no-rewrite", *VALUES)
    command("export", FILE, "scale", "-o", folder, "--target", "wgsl", "-D", "n=100", "-D", "n=3")
    return folder


@pytest.fixture(scope="module", params=["deno", pytest.param("chromium", marks=pytest.mark.large)])
def js(request, exported):
    running = host(request.param)
    folder = shutil.copytree(exported, running.new_folder(), dirs_exist_ok=True)
    return functools.partial(lambda body: running.run(folder, LOAD + body))


def test_launches_give_what_the_python_means(js):
    found = js("""
        const x = gpu.array(new Float32Array(101).fill(1));
        kernels.scale.launch(2, 64, { x });
        kernels.scale.forall(2, { x, by: 5, n: 3 });
        const longs = gpu.array(new BigInt64Array([0n, 0n, 1n << 40n, -7n]), { shape: [2, 2] });
        const out = gpu.zeros(64, "i64"), wide = gpu.zeros([2, 64], "i64");
        wide.write(BigInt64Array.from({ length: 128 }, (_, n) => BigInt(n) << 40n));
        kernels.gather.launch(1, 64, { out, x: wide, row: 1n });
        const bytes = new DataView(new ArrayBuffer(8 * 64));
        bytes.setFloat32(8, 1.5, true), bytes.setUint8(12, 200);
        const bodies = gpu.array(bytes, { type: "struct", shape: 64 }), weights = gpu.zeros(64);
        const extra = { mass: 2, tag: 3 };
        kernels.weigh.launch(1, 64, { out: weights, bodies, extra, shift: [0, 1] });
        const sums = gpu.zeros(64, "i32");
        kernels.planes.launch(1, 64, { out: sums });
        const z = gpu.zeros([5, 9]), numbers = Float32Array.from({ length: 45 }, (_, n) => n);
        kernels.double.tiles({ z, x: gpu.array(numbers, { shape: [5, 9] }) });
        const all = await Promise.all([x, longs, out, weights, sums, z].map((t) => t.read()));
        return all.map((items) => Array.from(items, Number));
    """)
    assert found[0] == [10, 10] + [2] * 98 + [1]
    assert found[1] == [0, 0, 1 << 40, -7]
    assert found[2] == [(n << 40) + 1 for n in range(64, 128)]
    assert found[3] == [7, 307] + [7] * 62
    assert found[4] == [7] * 64
    assert found[5] == [2 * n for n in range(45)]


def test_a_tensor_may_be_empty(js):
    assert js("return [...await gpu.array(new Float32Array(0)).read()];") == []


def test_matrices_and_complex_numbers(js):
    found = js("""
        const m = gpu.array(new Float32Array([1, 2, 3, 4]), { shape: [1, 2, 2] });
        const z = gpu.array(new Float32Array([1, 1]), { type: "c64" });
        kernels.turn.launch(1, 64, { m, z, by: [[0, 1], [2, 0]] });
        return [...await m.read(), ...await z.read()];
    """)
    assert found == [4, 1, 8, 3, 3, -1]


@pytest.mark.large
def test_forall_passes_the_limit_on_cubes_along_an_axis(js):
    found = js("""
        const x = gpu.array(new Float32Array([1, 1, 1, 1]));
        kernels.scale.forall(70_000 * 64 * 16, { x, n: 3 });
        return [...await x.read()];
    """)
    assert found == [2, 2, 2, 1]


def test_a_fault_is_thrown_once_with_its_line(js):
    message, kind, later = js("""
        const out = gpu.zeros(64, "i64");
        kernels.gather.launch(1, 64, { out, x: gpu.zeros([2, 64], "i64"), row: -(2n ** 40n) });
        const error = await out.read().catch((error) => error);
        return [error.message, error.kind, (await out.read()).length];
    """)
    line = FILE.read_text().splitlines().index("    out[ABSOLUTE_POS] = x[row, ABSOLUTE_POS] + row")
    assert message.startswith(f"index {-(2**40)} is out of bounds") and f":{line + 1}" in message
    assert (kind, later) == ("index", 64)


def test_integers_in_a_manifest_are_not_rounded(js):
    assert js("""
        const out = gpu.zeros(2, "u64");
        kernels.longs.launch(1, 64, { out, big: 2n ** 60n + 1n });
        return Array.from(await out.read(), String);
    """) == [str(2**63 + 1), str(2**60 + 1)]


def test_floats_are_printed_as_python_does_and_a_raise_names_its_class(js):
    texts = ["0.1", "2.0", "-0.0", "inf", "-inf", "nan", "1e+20", "1.5e-07", "0.33333334", "1024.0"]
    printed, exception, message = js(f"""
        const x = Float32Array.from({texts}, (text) => Number(text.replace("inf", "Infinity")));
        const printed = [];
        gpu.print = (text) => printed.push(...text.split("\\n"));
        kernels.show.launch(1, 64, {{ x: gpu.array(x) }});
        await gpu.sync();
        gpu.print = () => {{}};
        kernels.show.launch(1, 64, {{ x: gpu.zeros(1) }});
        const error = await gpu.sync().catch((error) => error);
        return [printed, error.exception, error.message];
    """)
    assert sorted(printed) == [f"{n} {text} 0.1" for n, text in enumerate(texts)]
    assert exception == "KeyError" and message.startswith("KeyError: 'too few', in kernel show")


def test_a_wait_throws_once_the_device_is_lost(js):
    messages = js("""
        const x = gpu.zeros(4);
        gpu.device.destroy();
        await gpu.device.lost;
        return Promise.all([gpu.sync(), x.read()].map((wait) => wait.catch((e) => e.message)));
    """)
    assert all("the device has been lost" in str(message) for message in messages), messages


def test_names_and_text_stay_text(js, exported):
    printed, items, message = js("""
        const printed = [], out = gpu.zeros(1, "i32");
        gpu.print = (text) => printed.push(text);
        kernels.constructor.launch(1, 64, { "größe": out, ["__proto__"]: 4, fn: 1 });
        const items = [...await out.read()];
        kernels.constructor.launch(1, 64, { "größe": out, ["__proto__"]: 4, fn: 10 });
        return [printed[0], items, await gpu.sync().catch((error) => error.message)];
    """)
    assert printed == "\n".join([f"{kernels.HOSTILE} 4 0.25"] * 64)
    assert items == [8] and kernels.HOSTILE in message
    code = (exported / "constructor.wgsl").read_text()
    assert code.isascii() and "alert" not in code
    assert (exported / "cubepy.mjs").read_bytes() == (
        ROOT / "cubepy/codegen/wgsl/cubepy.mjs"
    ).read_bytes()


MISTAKES = {
    "scale.launch(1, 32, { x })": "export it with --cube-dim 32",
    "scale.launch(1, 64, { x, n: 5 })": "not exported for n=5, but for ",
    "longs.launch(1, 64, { out: gpu.zeros(2, 'u64'), big: 2n ** 60n })": "not exported for big",
    "scale.launch(1, 64, x)": "takes its arguments by name",
    "scale.launch(1, 64, [x])": "takes its arguments by name",
    "scale.launch(1, 64, { x, bye: 5 })": "no parameter `bye`",
    "scale.launch(1, 64, { x: new Float32Array(4) })": "`x` must be a tensor",
    "scale.launch(1, 64, { x: longs })": "exported for f32, not this i64",
    "scale.launch(1, 64, { x, by: '2' })": "`by` must be a number",
    "scale.launch(-1, 64, { x })": "count must be whole numbers",
    "scale.launch(1, 64, { x: x.write(new Int32Array(100)) })": "not this Int32Array",
    "scale.launch(1, 64, { x: x.write([1]) })": "a typed array, not Array",
    "scale.launch(1, 64, { x: gpu.array(new Float64Array(1), { type: 'f32' }) })": "a Float32Array",
    "gather.launch(1, 64, { out: longs, x: longs, row: 0 })": "no other argument in its buffer",
    "gather.launch(1, 64, { out: longs, x: gpu.zeros(4, 'i64'), row: 0 })": "with 2 axes, not 1",
    "gather.launch(1, 64, { out: longs, x: longs, row: 0.5 })": "cannot hold 0.5",
    "gather.forall(1, { out: longs, x: longs, row: 0 })": "export it with --forall",
    "planes.launch(70000, 64, { out: gpu.zeros(1, 'i32') })": "over the limit of 65535",
    "double.launch(1, 1, { z: gpu.zeros([2, 2]), x: gpu.zeros([2, 2]) })": "use tiles()",
}


def test_mistakes_are_refused_by_name(js):
    calls = ", ".join(f"() => kernels.{call}" for call in MISTAKES)
    found = js(f"""
        const x = gpu.zeros(100), longs = gpu.zeros([2, 2], "i64");
        return [{calls}].map((call) => {{ try {{ call(); }} catch (e) {{ return e.message; }} }});
    """)
    for words, message in zip(MISTAKES.values(), found, strict=True):
        assert words in str(message)
    with pytest.raises(ScriptError, match="the device refused"):
        js("""
            const x = gpu.zeros(100);
            x.destroy(), kernels.scale.launch(1, 64, { x });
            await gpu.sync();
        """)


def test_the_folder_lists_its_modules_and_python_still_loads_it(exported, tmp_path):
    jsonschema, schema = pytest.importorskip("jsonschema"), json.loads(command("schema"))
    names = json.loads((exported / "wgsl-modules.json").read_text())
    assert {"planes", "planes.subgroups", "scale.rewritten", "gather"} <= {*names}
    for name in names:
        jsonschema.validate(json.loads((exported / f"{name}.json").read_text()), schema)
    folder = shutil.copytree(exported, tmp_path / "aot")
    command("export", FILE, "scale", "-o", folder, "--target", "cpu", "--no-rewrite")
    left = json.loads((folder / "wgsl-modules.json").read_text())
    assert left == [name for name in names if not name.startswith("scale")]
    cubepy.load(folder).scale.launch(cubepy.client("cpu"), 1, 64, x := np.ones(64, np.float32))
    assert (x == 2).all()


def test_an_export_spares_another_file_of_the_modules_name(tmp_path):
    (tmp_path / "cubepy.mjs").write_text("mine")
    arguments = ["export", str(FILE), "planes", "-o", str(tmp_path), "--target", "wgsl"]
    assert "did not write" in CliRunner().invoke(main, [*arguments, "--no-rewrite"]).output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_dump_is_what_compile_gives():
    compiled = kernels.planes.compile("wgsl")
    assert command("dump-wgsl", FILE, "planes") == compiled.text == compiled.binary.decode()
    assert compiled.manifest["features"] == [] and "subgroup" not in compiled.text
    assert "subgroupAdd" in command("dump-wgsl", FILE, "planes", "--subgroups")


@pytest.mark.parametrize("rewrite", [False, True])
def test_a_compiled_module_reports_loops_that_the_driver_ends_early(rewrite):
    @cube(launch=True)
    def running(x: Array[f32]):
        if cubepy.ABSOLUTE_POS == 0:
            for j in range(1, len(x)):
                x[j] = x[j - 1] + 1

    compiled, deno = running.compile("wgsl", rewrite=rewrite), host("deno")
    last = deno.run(
        deno.new_folder(),
        """
        const { Client, requestDevice } = await import("../cubepy/cubepy.mjs");
        const gpu = new Client(await requestDevice()), x = gpu.zeros(2 ** 22);
        gpu.add(input).launch(1, 64, { x });
        return x.read().then((items) => items.at(-1), (error) => error.message);
        """,
        {"manifest": compiled.manifest, "code": compiled.text},
    )
    assert last == 2**22 - 1 or re.search(r"ends loops after .* at .*test_exports\.py:\d+", last)


def test_a_kernel_gets_more_shared_memory_only_if_it_asks():
    @cube(launch=True)
    def staged(x: Array[f32], items: cubepy.Comptime[int]):
        memory = shared(f32, items)
        memory[UNIT_POS] = x[UNIT_POS]
        sync_cube()
        x[UNIT_POS] = memory[0]

    assert staged.compile("wgsl", {"items": 6001}).manifest["shared_bytes"] == 24016
    with pytest.raises(cubepy.CompileError, match="shared memory"):
        staged.compile("wgsl", {"items": 20000})


def test_a_tensor_of_f64_is_refused_with_the_cure():
    @cube(launch=True)
    def wide(x: Array[f64]):
        x[0] = 1

    with pytest.raises(cubepy.FeatureNotSupported, match="float32"):
        wide.compile("wgsl")


def test_the_example_page_draws_in_chromium():
    running = host("chromium")
    folder = shutil.copytree(ROOT / "examples/web", running.new_folder(), dirs_exist_ok=True)
    options = (folder / "julia.py").read_text().split("cubepy export julia.py -o aot")[1]
    command("export", folder / "julia.py", "-o", folder / "aot", *options.split("\n")[0].split())
    status, pixels = running.run(
        folder,
        """
        const frame = document.createElement("iframe");
        frame.src = new URL("index.html", import.meta.url);
        await new Promise((onload) => document.body.append(Object.assign(frame, { onload })));
        const find = (name) => frame.contentDocument.querySelector(name), status = find("#status");
        while (/^Loading/.test(status.textContent)) await new Promise((go) => setTimeout(go, 50));
        const { data } = find("canvas").getContext("2d").getImageData(0, 200, 640, 8);
        return [status.textContent, [...data]];
        """,
    )
    assert status.startswith("The Julia set")
    y, x = np.mgrid[200:208, :640]
    z, steps = ((2 * x - 640) + 1j * (2 * y - 480)) * 1.2 / 480, np.zeros((8, 640))
    for _ in range(200):
        steps += (is_near := abs(z) < 2)
        z = np.where(is_near, z * z + (-0.8 + 0.156j), z)
    shade = np.sqrt(steps / 200) * (steps < 200)
    expected = 255 * np.stack([shade, shade**2, 4 * shade * (1 - shade), np.ones_like(shade)], -1)
    # Near the set's edge, a rounding changes the count of steps.
    assert (abs(np.reshape(pixels, (8, 640, 4)) - expected).max(-1) < 2).mean() > 0.9
