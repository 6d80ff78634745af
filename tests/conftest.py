"""One suite for every client. All SPIR-V and PTX that a test causes is also checked offline.

CUBEPY_TEST_CLIENTS picks the clients, as in "cuda,wgpu". By default they are all those present,
and wgpu must be among them. `vulkan` then runs only the tests that name it and those of
`VULKAN_SHARE`, unless `--large` is given.

With Khronos's validation layer on (see `make test-vulkan`), a test fails if the layer complains.
"""

import dataclasses
import functools
import gc
import os
import re
import zlib
from collections import defaultdict

import pytest

import cubepy
from cubepy.codegen.ptx import emitter as ptx
from cubepy.codegen.spirv import emitter as spirv
from cubepy.codegen.targets import ptx_target
from cubepy.compiler import driver
from cubepy.frontend.lower import INTERNAL
from cubepy.launch.dispatch import Dispatcher
from cubepy.runtime import devices
from cubepy.runtime.debug.client import rewriting_client
from cubepy.runtime.devices import KINDS
from tests.platforms import PROFILES, client_as
from tests.tools import assemble_ptx, has_cuda, validate_spirv
from tests.web.client import HOSTS, web_client

TAKING_TURNS = ("cpu", "debug", "wgpu")
# What these check is settled before a back end sees the kernel, unless a test's name has "client".
BEFORE_BACK_ENDS = tuple(
    f"tests/{name}"
    for name in (
        *("frontend/array_expressions", "frontend/builtins", "frontend/objects"),
        *("frontend/operations", "frontend/python", "frontend/core/test_accumulators"),
        *("frontend/core/test_control_flow", "gradients", "kernels", "ufuncs"),
    )
)
GPUS = ("cuda", "vulkan", "wgpu")
# What the vulkan client does in its own way. It shares nearly all of its compiler with wgpu.
VULKAN_SHARE = tuple(
    f"tests/{name}.py"
    for name in ("runtime/test_streams", "runtime/test_graphs", "runtime/test_interrupts")
)


@functools.cache
def client_names():
    if chosen := os.environ.get("CUBEPY_TEST_CLIENTS"):
        return chosen.split(",")
    return [kind for kind in KINDS if kind != "cuda" or has_cuda()]


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the tests marked large too")
    parser.addoption(
        "--as",
        choices=[*PROFILES, *HOSTS],
        help="in the place of wgpu, use a platform's profile, or WGSL in a JavaScript host",
    )


def pytest_sessionstart(session):
    if name := session.config.getoption("--as"):
        stand_in = web_client(name) if name in HOSTS else client_as(name)
        devices._clients["wgpu"] = devices._clients["wgpu:0"] = stand_in


def pytest_configure(config):
    gc.set_threshold(50_000)  # compiling makes many small objects
    config.addinivalue_line("markers", "only(*names): run on these clients alone")
    config.addinivalue_line("markers", "without(*names): run on all clients but these")


def _parameters(test):
    return test.callspec.params if hasattr(test, "callspec") else {}


def _is_in_vulkans_share(test):
    if "vulkan" not in (_parameters(test).get("client"), _parameters(test).get("gpu")):
        return True
    named = any("wgpu" not in mark.args for mark in test.iter_markers("only"))
    return named or test.nodeid.startswith(VULKAN_SHARE)


def _out_of_turn(tests):
    """Where a test has several cases, the clients that need no GPU take them in turn.

    With fewer cases, `debug` takes them all, and `cpu` and `wgpu` share those `BEFORE_BACK_ENDS`.
    """
    cases = defaultdict(lambda: defaultdict(list))
    for test in tests:
        if _parameters(test).get("client") in TAKING_TURNS:
            cases[test.path, test.originalname][_parameters(test)["client"]].append(test)
    for (_, name), by_client in cases.items():
        counts = {len(own) for own in by_client.values()}
        if len(counts) == 1 and min(counts) < len(by_client) == len(TAKING_TURNS):
            if by_client["debug"][0].nodeid.startswith(BEFORE_BACK_ENDS) and "client" not in name:
                del by_client["debug"]
                counts = {len(by_client)}
        if len(counts) == 1 and min(counts) >= len(by_client):
            for turn, client in enumerate(sorted(by_client), zlib.crc32(name.encode())):
                own = enumerate(by_client[client])
                yield from (test for n, test in own if (n - turn) % len(by_client))


def pytest_collection_modifyitems(config, items):
    if not (os.environ.get("CUBEPY_TEST_CLIENTS") or config.getoption("--large")):
        left_out = set(_out_of_turn(items))
        items[:] = [x for x in items if x not in left_out and _is_in_vulkans_share(x)]


def pytest_collection_finish(session):
    gc.collect()
    gc.freeze()  # the tests and the libraries stay, so later collections need not look at them


def pytest_generate_tests(metafunc):
    if "client" in metafunc.fixturenames:
        names = client_names()
        for mark in metafunc.definition.iter_markers():
            if mark.name in ("only", "without"):
                names = [name for name in names if (name in mark.args) == (mark.name == "only")]
        metafunc.parametrize("client", names, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("--large"):
        pytest.skip("large: run with --large")


def _is_for_lack_of_a_type(test, error):
    clients = [test.funcargs[name] for name in ("client", "gpu") if name in test.funcargs]
    is_refusal = isinstance(error, cubepy.FeatureNotSupported) and re.search(
        "support f64|i64, which the device lacks", str(error)
    )
    return is_refusal and any("f64" not in client.properties.types for client in clients)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and _is_for_lack_of_a_type(item, call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, "the device lacks a type")
    if report.passed and "Validation Error" in report.capstdout:
        report.outcome, report.longrepr = "failed", "Vulkan's validation layer complained"
    return report


@pytest.fixture
def client(request):
    found = cubepy.client(request.param)
    yield found
    found.sync()


@functools.cache
def _interpreter():
    """It reports races, false claims of alignment, and any access outside a tensor."""
    return rewriting_client(ptx_target("sm_90"))


@pytest.fixture
def interpreter():
    yield _interpreter()
    _interpreter().sync()


@pytest.fixture(params=["interpreter", *filter(GPUS.__contains__, client_names())])
def gpu(request):
    """The GPU rewrites run on the devices present, and in the strict interpreter."""
    found = _interpreter() if request.param == "interpreter" else cubepy.client(request.param)
    yield found
    found.sync()


@pytest.fixture(scope="session", autouse=True)
def check_all_emitted_code(tmp_path_factory, pytestconfig):
    def checking(emit, check):
        def emit_and_check(function, plan, target):
            program = emit(function, plan, target)
            check(program.binary)
            return program

        return emit_and_check

    plain_request = Dispatcher.request

    def request_and_assemble(self, *args):
        """With no GPU, what runs on the CPU goes through the PTX back end too."""
        client, request = plain_request(self, *args)
        test = os.environ.get("PYTEST_CURRENT_TEST", "").encode()
        chosen = pytestconfig.getoption("--large") or zlib.crc32(test) % 10 == 0
        if chosen and request.target.backend == "cpu" and not request.options.print_ir:
            target = ptx_target("sm_90", ["host_memory"])
            try:
                driver.compile_kernel(dataclasses.replace(request, target=target))
            except cubepy.CompileError as error:
                # The kernel may be wrong on purpose, or too large for a GPU. A crash is neither.
                if INTERNAL in error.message:
                    pytest.fail(f"compiling for PTX: {error}")  # which no `raises` catches
        return client, request

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBEPY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(spirv, "emit", checking(spirv.emit, validate_spirv))
        patch.setattr(ptx, "emit", checking(ptx.emit, assemble_ptx))
        if not has_cuda():
            patch.setattr(Dispatcher, "request", request_and_assemble)
        yield
