import os
import subprocess
import sys

from tests.tools import ROOT


def snapshot(action, folder):
    script, only = ROOT / "scripts/snapshot_code.py", ["--only", "saxpy$"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, script, action, folder, *only]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_only_the_program_that_has_changed_is_reported(tmp_path):
    assert snapshot("write", tmp_path).returncode == 0
    (ptx,) = tmp_path.glob("*.ptx")
    ptx.write_text(ptx.read_text().replace("fma.rn", "fma.rz"))
    compared = snapshot("compare", tmp_path)
    assert compared.returncode == 1
    assert compared.stdout.endswith(f"1 of 3 programs differ\n  {ptx.name}\n")
