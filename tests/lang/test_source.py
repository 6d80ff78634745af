"""Kernels can be defined anywhere, and never compile as the wrong text."""

import doctest
import functools
import importlib
import os
import pickle
import py_compile
import subprocess
import sys
import textwrap
import zipfile

import numpy as np
import pytest

import cubepy
from cubepy import Array, CompileError, cube, f32, i32
from tests.tools import ROOT, ints, python, run

IMPORTS = "import math\nimport numpy as np\nfrom cubepy import Array, cube, f32, f64, i32\n"
KERNEL = """\
@cube(launch=True)
def kernel(x: Array[i32]):
    step: i32 = math.floor(x[0] / 7)
    x[0] += step
    x[0] += step
    x[0] *= 2

"""
LAUNCH = "x = np.array([15], np.int32)\nkernel[1, 1](x)\nprint('result', x[0])\n"
SCRIPT = IMPORTS + KERNEL + LAUNCH
FACTORY = """\
def make():
    @cube(launch=True)
    def kernel(x: Array[i32]):
        v: f32 = 16777217
        x[0] = i32(v) - x[0] * 2
    return kernel

"""


def result(kernel, start=15):
    return run(cubepy.client("debug"), kernel, ints(start))[0][0]


def interpreter(*args, **options):
    done = python(*args, CUBEPY_DEVICE="debug", **options)
    return done.stdout + done.stderr


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "kernels", raising=False)  # other tests use that name too
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def load(text=None):
        if text is not None:
            (tmp_path / "kernels.py").write_bytes(text.encode() if isinstance(text, str) else text)
        importlib.invalidate_caches()
        return importlib.import_module("kernels")

    yield load
    sys.modules.pop("kernels", None)


def edit(module, old, new):
    with open(module.__file__, "r+") as file:
        text = file.read()
        file.seek(0)
        file.write(text.replace(old, new))
        file.truncate()
    later = os.stat(module.__file__).st_mtime + 2
    os.utime(module.__file__, (later, later))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(b"\xef\xbb\xbf" + (IMPORTS + KERNEL).encode(), id="BOM"),
        pytest.param((IMPORTS + KERNEL).replace("\n", "\r\n"), id="CRLF"),
        pytest.param((IMPORTS + KERNEL).replace("\n", "\r"), id="CR"),
        pytest.param((IMPORTS + KERNEL).replace("    ", "\t").rstrip(), id="tabs"),
        pytest.param(IMPORTS + "\f\n# \x1c\u2028\x85\n\f" + KERNEL, id="form feeds"),
        pytest.param(
            f"# coding: latin-1\n{IMPORTS}{KERNEL}".replace("step", "é").encode("latin-1"),
            id="Latin-1",
        ),
        pytest.param("from __future__ import annotations\n" + IMPORTS + KERNEL, id="postponed"),
        pytest.param(IMPORTS + "if True:\n" + textwrap.indent(KERNEL, " "), id="indented"),
        pytest.param(IMPORTS + KERNEL.replace("= 2", "= 3") + KERNEL, id="redefined"),
        pytest.param("try:\n import math\nfinally: pass\n" + IMPORTS[12:] + KERNEL, id="try"),
    ],
)
def test_files_of_every_form(load, text):
    assert result(load(text).kernel) == 38


def test_names_and_folders_beyond_ascii(client, tmp_path):
    (file := tmp_path / "größe 值" / "kernels.py").parent.mkdir()
    body = "def größe(值: Array[i32]):\n    λ = 4; µ = 3; 值[0] = 值[0] * λ + µ\n"
    file.write_text(IMPORTS + "@cube(launch=True)\n" + body, "utf-8")
    spec = importlib.util.spec_from_file_location("kernels", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert run(client, module.größe, ints(5))[0][0] == 23
    assert module.größe.compile("ptx").text.isascii()


def test_closures_methods_lambdas_and_decorators():
    def tagged(function):
        function.tag = 1
        return function

    def wrapping(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Filter:
        gain = 3

        @cube
        def apply(self, v):
            __scaled = v * self.gain
            return __scaled

        @staticmethod
        @cube
        def offset(v):
            return v + 1

    double, negate = cube(lambda v: v * 2), cube(lambda v, by=lambda: 0: -v)
    instance = Filter()

    @cube
    @wrapping
    def helper(v):
        return negate(double(v))

    @tagged
    @cube(
        launch=True,
    )
    @tagged
    def kernel(x: "Array[i32]"):
        """A docstring
        that is not indented."""
        assert x[0] > 0, "pytest rewrites this"
        x[0] = helper(Filter.offset(instance.apply(x[0])))

    assert result(kernel, 5) == -32


def test_a_zip_file(load, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.writestr("kernels.py", IMPORTS + KERNEL + FACTORY)
    monkeypatch.syspath_prepend(tmp_path / "bundle.zip")
    assert result(load().kernel) == 38
    assert result(load().make(), 0) == 16777216


def test_bytecode_alone_is_refused_with_the_remedy(load, tmp_path):
    (source := tmp_path / "kernels.py").write_text(IMPORTS + FACTORY.replace("v: f32", "v: i32"))
    py_compile.compile(source, tmp_path / "kernels.pyc")
    source.unlink()
    with pytest.raises(CompileError, match=r"(?s)cannot find the source.*keep the \.py file"):
        result(load().make())


def test_a_file_edited_after_import_compiles_as_it_was_imported(load):
    module = load(IMPORTS + KERNEL + FACTORY)
    edit(module, "*= 2", "*= 3")
    edit(module, "v: f32", "v: f64")
    assert (result(module.kernel), result(module.make(), 0)) == (38, 16777216)
    importlib.reload(module)
    assert (result(module.kernel), result(module.make(), 0)) == (57, 16777217)


@pytest.mark.parametrize(
    "change", [("* 2", "* 3"), ("v: f32", "v: f64"), ("def make", "\ndef make"), ("return", "(")]
)
def test_an_edit_before_anything_was_decorated_is_refused(load, change):
    edit(module := load(IMPORTS + FACTORY), *change)
    with pytest.raises(CompileError, match=r"(?s)no longer matches.*reload"):
        result(module.make())


def test_an_edit_under_pytest_is_refused_too(tmp_path):
    (tmp_path / "test_edited.py").write_text(
        IMPORTS + "import pathlib, pytest\n"
        "def test():\n"
        "    file = pathlib.Path(__file__)\n"
        "    file.write_text(file.read_text().replace('> ' + '1', '> 2'))\n"
        "    @cube(launch=True)\n"
        "    def kernel(x: Array[i32]):\n"
        "        assert x[0] > 1\n"
        "    with pytest.raises(Exception, match='no longer matches'):\n"
        "        kernel[1, 1](np.array([5], np.int32))\n"
    )
    (tmp_path / "conftest.py").write_text("import cubepy")
    output = interpreter("-m", "pytest", "-q", cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 passed" in output


def test_exec(tmp_path):
    source, indented = IMPORTS + KERNEL, textwrap.indent(IMPORTS + KERNEL, "  ")
    (path := tmp_path / "script.py").write_text(source.replace("2\n\n", "3\n"))
    scopes = [{}, {}, {}, {}]
    exec(source, scopes[0])
    exec(compile(source, "generated", "exec"), scopes[1])
    exec(textwrap.dedent(indented), scopes[2])
    exec(path.read_text(), scopes[3])
    assert [result(scope["kernel"]) for scope in scopes] == [38, 38, 38, 57]


def test_exec_of_an_item():
    texts, scope = {"one": IMPORTS + KERNEL.replace("step: i32", "step")}, {}
    exec(texts["one"], scope)
    assert result(scope["kernel"]) == 38


def test_a_function_from_exec_can_be_decorated_afterwards():
    source = "def kernel(x: Array[i32]):\n    x[0] += 4"
    exec(source, scope := {"Array": Array, "i32": i32})
    assert result(cube(launch=True)(scope["kernel"])) == 19


@pytest.mark.parametrize("change", [("* 2", "* 3"), ("v: f32", "v: f64")])
def test_text_that_changes_on_its_way_to_exec_is_not_mistaken(change):
    template, scope = IMPORTS + FACTORY + "kernel = make()", {}
    exec(template.replace(*change), scope)
    with pytest.raises(CompileError, match=r"(?s)cannot find the source.*exec\(source, names\)"):
        result(scope["kernel"])
    source = template.replace(*change)
    exec(source, scope)
    assert result(scope["kernel"], 1) == {"* 3": 16777213, "v: f64": 16777215}[change[1]]


def test_python_dash_c():
    assert "result 38" in interpreter("-Bc", SCRIPT, "-c", "another argument")


def test_a_script_that_is_piped_to_python_is_refused_with_the_remedy():
    output = interpreter("-", input=SCRIPT)
    assert "cannot find the source" in output and "cubepy run -" in output


def test_cubepy_run_reads_a_pipe_of_any_size():
    script = IMPORTS + KERNEL + "# filler\n" * 50_000 + FACTORY + LAUNCH
    script += "import sys, __main__\nprint(sys.argv, __main__.make is make)\n"
    script += "make()[1, 1](x)\nprint(x[0])\nkernel[1, 1](x[:0])\n"
    output = interpreter("-m", "cubepy", "run", "-", "argument", input=script)
    assert f"result 38\n['-', 'argument'] True\n{16777216 - 76}\n" in output
    assert "<stdin>:6" in output and "math.floor(x[0] / 7)" in output


@pytest.mark.skipif(sys.platform == "win32", reason="needs pread")
def test_a_long_file_on_stdin(tmp_path):
    (script := tmp_path / "script").write_text(SCRIPT + "# filler\n" * 20_000)
    environment = os.environ | {"CUBEPY_DEVICE": "debug"}
    with script.open() as file:
        output = subprocess.check_output([sys.executable], stdin=file, cwd=ROOT, env=environment)
    assert b"result 38" in output


def test_ipython(tmp_path):
    pytest.importorskip("IPython")
    cells = [
        IMPORTS,
        "%cd .\n" + KERNEL,
        LAUNCH,
        "%%time\n" + KERNEL.replace("step: i32", "step"),
        LAUNCH,
    ]
    (script := tmp_path / "cells.py").write_text(
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"for cell in {cells!a}:\n    InteractiveShell.instance().run_cell(cell)"
    )
    assert interpreter(script, IPYTHONDIR=str(tmp_path)).count("result 38") == 2


def test_under_coverage_and_without_asserts_or_columns(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert "result 38" in interpreter("-m", "coverage", "run", "--branch", script, cwd=tmp_path)
    assert "result 38" in interpreter("-X", "no_debug_ranges", script)


@pytest.mark.parametrize("basic", ["", "1"][: 1 + (sys.version_info >= (3, 13))])
def test_the_prompt(tmp_path, basic):
    pexpect = pytest.importorskip("pexpect")
    environment = {"CUBEPY_DEVICE": "debug", "HOME": str(tmp_path), "TERM": "xterm"}
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    environment |= {"PYTHON_BASIC_REPL": basic} if basic else {}
    with pexpect.spawn(sys.executable, ["-q"], env=os.environ | environment, timeout=120) as prompt:
        prompt.expect(">>> ")
        typed = SCRIPT + FACTORY + "kernel = make()\n" + LAUNCH
        if sys.version_info >= (3, 13) and not basic:  # it indents by itself, unless in a paste
            prompt.send(f"\x1b[200~{typed}\x1b[201~")
            prompt.expect("16777217")
            typed = "\r\r"
        prompt.send(typed)
        assert prompt.expect(["result 38", "Error"]) == 0, prompt.before
        assert prompt.expect(["result 16777186", "Error"]) == 0, prompt.before


def test_postponed_annotations_can_name_a_closures_locals():
    def make(dtype):
        @cube(launch=True)
        def kernel(x: "Array[dtype]"):
            x[0] += 1

        return kernel

    assert result(make(i32)) == 16
    with pytest.raises(TypeError, match="f32"):
        make(f32).launch(cubepy.client("debug"), 1, 1, np.zeros(1, np.int32))


def test_a_kernel_is_pickled_by_name(load):
    kernel = load(IMPORTS + KERNEL).kernel
    assert result(kernel) == 38 and pickle.loads(pickle.dumps(kernel)) is kernel


def test_a_doctest():
    lines = [
        (">>> " if line[:1] not in " d" else "... ") + line for line in SCRIPT.splitlines() if line
    ]
    text = "\n".join(lines).replace("kernel[1, 1](x)", "kernel.launch('debug', 1, 1, x)")
    test = doctest.DocTestParser().get_doctest(text + "\nresult 38", {}, "example", None, 0)
    assert doctest.DocTestRunner().run(test).failed == 0
