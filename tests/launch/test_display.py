"""One notebook runs in a real Jupyter kernel, and each test looks at some of its cells."""

import html.parser
import os
import re

import numpy as np
import pytest

import cubepy
from cubepy import Array, cube, f32, i32, inline_ptx, tile
from tests.tools import ROOT, python

CELLS = {
    "imports": "import pickle, numpy as np, cubepy\nfrom cubepy import *\nGAIN = 1",
    "helper": "@cube\ndef step(v):\n    return v + 1\nstep",
    "kernel": """
@cube(launch=True)
def apply(x: Array[F], n: Comptime[int]):
    if ABSOLUTE_POS < n:  # </pre><script>alert("&")</script>
        x[ABSOLUTE_POS] = GAIN * step(x[ABSOLUTE_POS])
apply""",
    "launch": "x = cubepy.client().full(3, 10, f64)\napply[1, 32](x, 3)\nx",
    "launched": "apply",
    "new helper": "@cube\ndef step(v):\n    return v * 4\napply[1, 32](x, 3)\nx",
    "new global": "GAIN = -1\napply[1, 32](x, 3)\nawait x.to_host()",
    "pickle": "_ = open('sent', 'wb').write(pickle.dumps(apply))",
    "print": "@cube(launch=True)\ndef say(x: Array[F]):\n    print(x[0])\nsay[1, 1](np.ones(1))",
    "fault": "apply[1, 32](np.zeros(2), 3)",
    "mistake": "@cube\ndef step(v):\n    return v + nothing\napply[1, 32](x, 3)",
    "shown mistake": "apply",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def outputs(folder):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS.values())])
    own = {"PYTHONPATH": str(ROOT), "CUBEPY_DEVICE": "cpu", "IPYTHONDIR": str(folder / "ipython")}
    runner = nbclient.NotebookClient(notebook, timeout=120, allow_errors=True)
    runner.execute(cwd=str(folder), env=os.environ | own)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def shown(outputs, name, kind="text/plain"):
    (output,) = outputs[name]
    assert "data" in output, output
    return output.data[kind]


class Panes(html.parser.HTMLParser):
    """What a browser would make of a kernel's display."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)
        self.caption, *rest = self.texts
        self.by_title = dict(zip(rest[::2], rest[1::2], strict=True))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_a_kernel_shows_its_source_and_code(outputs):
    panes = Panes(shown(outputs, "launched", "text/html"))
    assert list(panes.by_title) == ["Source", "IR", "SPIR-V", "PTX"]
    assert all(fact in panes.caption for fact in ["F=f64", "n=3", "(32, 1, 1)"])
    source, ir, spirv, ptx = panes.by_title.values()
    assert source == CELLS["kernel"].strip().removesuffix("\napply") and "script" not in panes.tags
    assert "store" in ir and "OpFAdd" in spirv and re.search(r"add[.rn]*\.f64", ptx)


def test_with_no_comptime_values_yet_it_shows_its_source(outputs):
    panes = Panes(shown(outputs, "kernel", "text/html"))
    assert list(panes.by_title) == ["Source"] and "depends on n" in panes.caption
    assert "return v + 1" in Panes(shown(outputs, "helper", "text/html")).by_title["Source"]


def test_tensors_show_what_later_cells_changed(outputs):
    assert shown(outputs, "launch").startswith("Tensor([11., 11., 11.], shape=(3,), dtype=f64")
    assert "[44., 44., 44.]" in shown(outputs, "new helper")
    assert "[-176., -176., -176.]" in shown(outputs, "new global")


def test_output_and_errors_go_to_their_cell(outputs):
    assert outputs["print"][0].text == "1.0\n"
    assert "x[ABSOLUTE_POS] = GAIN" in outputs["fault"][0].evalue
    assert outputs["mistake"][0].ename == "CompileError"
    assert "return v + nothing" in outputs["mistake"][0].evalue
    assert "nothing" in Panes(shown(outputs, "shown mistake", "text/html")).by_title["PTX"]


def test_its_kernel_runs_elsewhere_once_the_notebook_has_ended(outputs, folder):
    code = "import pickle, numpy; x = numpy.ones(2); pickle.load(open('sent', 'rb'))[1, 2](x, 2)"
    done = python("-c", code + "; print(x)", cwd=folder, CUBEPY_DEVICE="debug")
    assert done.stdout == "[-4. -4.]\n", done.stderr


def test_tile_kernels_and_those_for_one_target_show_too():
    @tile.kernel
    def clear(z: tile.Partition[f32]):
        z.store(0.0)

    @cube(launch=True)
    def clock(x: Array[i32]):
        x[0] = inline_ptx("mov.u32 $0, %clock;", returns=i32)

    clear(cubepy.client("debug").ones(8).partition(4))
    panes = Panes(clear._repr_html_())
    assert "z.shape=(4,)" in panes.caption and ".entry clear" in panes.by_title["PTX"]
    panes = Panes(clock._repr_html_()).by_title
    assert "%clock" in panes["PTX"] and "inline_ptx" in panes["SPIR-V"]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (1001,), (7, 150), (40, 6, 8)])
def test_a_tensor_prints_as_numpy_does(client, shape):
    items = np.arange(np.prod(shape), dtype=np.int32).reshape(shape).T
    expected = np.array2string(items, separator=", ", prefix="Tensor(")
    tensor = client.array(items.T).T
    assert str(tensor).startswith(f"Tensor({expected},")
    with client.graph():
        assert str(tensor) == repr(tensor)
