import dataclasses
import subprocess

import pytest

import cubepy
from cubepy.codegen import stored
from cubepy.codegen.targets import ptx_target
from cubepy.compiler import driver
from cubepy.runtime.debug.client import rewriting_client
from tests.tools import has_cuda, tool


@pytest.fixture(params=["interpreted", "cuda"])
def hopper(request, monkeypatch, tmp_path):
    if request.param == "cuda":
        if not has_cuda() or "warpgroups" not in cubepy.client("cuda").properties.features:
            pytest.skip("needs an sm_90 GPU")
        return cubepy.client("cuda")
    interpret, assembled = driver.Compilation._for_interpreter, set()
    is_random = "seed" in request.fixturenames

    def assemble_too(compilation, choice):
        """`ptxas` also says if a product's registers are touched while it runs."""
        compiled, request = interpret(compilation, choice), compilation.request
        if compiled.program.plan.tensor_maps and request.kernel not in assembled:
            assembled.add(request.kernel)
            real = dataclasses.replace(request, target=ptx_target("sm_90"))
            program = driver.compile_kernel(real).program
            assert stored.decode(stored.encode(program.plan, [], b""))[0] == program.plan
            (source := tmp_path / "kernel.ptx").write_bytes(program.binary)
            command = [tool("ptxas"), "-arch=sm_90a", "-o", tmp_path / "kernel.cubin", source]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0 and (is_random or not done.stderr), done.stderr
        return compiled

    monkeypatch.setattr(driver.Compilation, "_for_interpreter", assemble_too)
    return rewriting_client(ptx_target("sm_90", processors=2))
