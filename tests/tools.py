"""What tests share: the outside validators, and short ways to run a kernel or a program."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import cubepy

ROOT = Path(__file__).parent.parent


@functools.cache
def has_cuda():
    try:
        cubepy.client("cuda")
    except cubepy.DeviceError:
        return False
    return True


@functools.cache
def tool(name):
    wheels = Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}")
    found = next(wheels, None) or shutil.which(name)
    assert found, f"{name} is missing: `make test` installs it"
    return str(found)


def run_tool(name, *args, data=b""):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        done = subprocess.run([tool(name), *args, file.name], capture_output=True)
    assert done.returncode == 0, f"{name}: {(done.stdout + done.stderr).decode()}"
    return done.stdout


def validate_spirv(binary):
    if b"SPV_KHR_cooperative_matrix" not in binary or spirv_val_knows_matrices():
        run_tool("spirv-val", "--target-env", f"vulkan1.{binary[5] - 2}", data=binary)


@functools.cache
def spirv_val_knows_matrices():
    """Debian's does not, but conda-forge's does. Those of bf16 came in 2025."""
    version = subprocess.run([tool("spirv-val"), "--version"], capture_output=True).stdout
    return any(year >= b"2026" for year in re.findall(rb"(\d{4})\.", version))


def assemble_ptx(text):
    arch = re.search(rb"\.target (\w+)", text)[1].decode()
    run_tool("ptxas", f"-arch={arch}", "-O0", "-o", os.devnull, data=text)


def run(client, kernel, *args, count=1, dim=1):
    """Launches on copies of the arrays among `args`, and gives them back as they end up."""
    args = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    kernel.launch(client, count, dim, *args)
    return [arg for arg in args if isinstance(arg, np.ndarray)]


def ints(*items):
    return np.array(items, np.int32)


def floats(*items):
    return np.array(items, np.float32)


def python(*args, cwd=ROOT, input=None, **environment):
    """Runs a new interpreter that can import this cubepy."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        input=input,
        env=os.environ | {"PYTHONPATH": path} | environment,
    )
