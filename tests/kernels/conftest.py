import dataclasses

import pytest

from cubepy.codegen.targets import ptx_target
from cubepy.runtime.debug.client import rewriting_client


@pytest.fixture
def hopper():
    """A client that interprets what the compiler makes for sm_90."""
    target = ptx_target("sm_90", processors=3)
    # The interpreter must know the size of shared memory when a kernel is compiled.
    known = {"features": target.features - {"dynamic_shared"}}
    client = rewriting_client(dataclasses.replace(target, **known))
    client.properties = dataclasses.replace(client.properties, processors=3)
    return client


@pytest.fixture
def exhaustive(request, client):
    """It runs on `cuda`, and on the clients that `reference.usually_on` has named."""
    names = getattr(request.function, "usual_clients", ())
    if not client.name.startswith(("cuda", *names)) and not request.config.getoption("--large"):
        pytest.skip("one of many cases that each compile kernels: run with --large")


@pytest.fixture
def thorough(request, client):
    if client.name.startswith(("cpu", "vulkan", "wgpu")) and not request.config.getoption(
        "--large"
    ):
        pytest.skip("compiles many kernels: run with --large")
