"""The GPU rewrites run on the devices present, and in the strict interpreter."""

import functools

import pytest

import cubepy
from cubepy.codegen.targets import ptx_target
from cubepy.runtime.debug.client import rewriting_client
from tests.conftest import client_names


@functools.cache
def _interpreter():
    """It reports races, false claims of alignment, and any access outside a tensor."""
    return rewriting_client(ptx_target("sm_90"))


@pytest.fixture(params=["interpreter", *(n for n in client_names() if n in ("cuda", "wgpu"))])
def gpu(request):
    found = _interpreter() if request.param == "interpreter" else cubepy.client(request.param)
    yield found
    found.sync()
