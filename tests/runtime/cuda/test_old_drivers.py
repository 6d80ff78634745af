"""Older NVIDIA drivers, as a stand-in for libcuda shows them to the real bindings."""

import re
import subprocess
import sys

import pytest

from cubepy import Array, cube, f32
from tests.tools import python, tool

# It has a function only if the bindings ask for a form of it that its version has.
STAND_IN = r"""
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuEventElapsedTime(float *ms, char *first, char *second) { *ms = second - first; return 0; }
int cuPointerGetAttribute(int *data, int which, long address) { *data = 3; return which != 9; }
#if VERSION >= 12000
int cuGetProcAddress_v2(const char *name, void **found, int since, long flags, int *status) {
    *found = since > VERSION ? 0 : (void *)cuInit;
    return 0;
}
#endif
"""


def with_driver(version, folder, script):
    (folder / "cuda.c").write_text(STAND_IN)
    options = "-shared", "-fPIC", f"-DVERSION={version}", "-Wl,-soname,libcuda.so.1"
    subprocess.run([tool("gcc"), *options, "-o", "libcuda.so.1", "cuda.c"], cwd=folder, check=True)
    return python("-c", script, LD_LIBRARY_PATH=str(folder))


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is built for Linux")
class TestWithAStandIn:
    def test_11_8_is_refused_by_name(self, tmp_path):
        done = with_driver(11080, tmp_path, "import cubepy; cubepy.client('cuda')")
        assert re.search(r"FeatureNotSupported: .*12\.0.* has CUDA 11\.8: update", done.stderr)

    def test_12_0_times_events_and_an_array_opens_only_its_own_gpu(self, tmp_path):
        script = """if True:
            import cubepy, sys
            from cubepy.runtime.cuda import driver
            from cubepy.runtime.interop import importing
            print(driver.elapsed_time(driver.driver().CUevent(16), driver.driver().CUevent(48)))
            class Foreign:
                __cuda_array_interface__ = {"typestr": "<f4", "shape": (1,), "data": (64, False)}
            importing.cuda_client = sys.exit
            cubepy.from_dlpack(Foreign())
        """
        done = with_driver(12000, tmp_path, script)
        assert (done.stdout, done.returncode) == ("(0, 32.0)\n", 3), done.stderr


@pytest.mark.parametrize(("arch", "version"), [("sm_120", "8.7"), ("sm_121", "8.8")])
def test_a_gpu_gets_the_ptx_of_its_first_driver(arch, version):
    @cube(launch=True)
    def kernel(x: Array[f32]):
        x[0] = 1

    assert f".version {version}\n" in kernel.compile("ptx", arch=arch).text
