import runpy

import pytest

from tests.tools import ROOT


@pytest.mark.parametrize("probe", ["launch_attributes", "driver", "transaction"])
def test_the_probe_passes(client, probe, monkeypatch, capsys):
    monkeypatch.setenv("CUBEPY_DEVICE", client.name)
    assert runpy.run_path(ROOT / "probes" / f"{probe}.py")["main"]() == 0
    output = capsys.readouterr().out
    assert "WRONG" not in output
    assert "skipped" not in output or "clusters" not in client.properties.features
