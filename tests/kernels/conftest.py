import pytest


@pytest.fixture
def thorough(request, client):
    if client.name.startswith(("cpu", "vulkan", "wgpu")) and not request.config.getoption(
        "--large"
    ):
        pytest.skip("compiles many kernels: run with --large")
