import pytest

from cubepy import Tensor, f32, tile


@tile.kernel
def double(z: tile.Partition[f32], x: Tensor[f32]):
    z.store(2 * tile.load_like(x, z))


@pytest.mark.without("debug")
def test_explain_says_how_tiles_map_to_units_and_runs_nothing(client):
    z, x = client.zeros(4096), client.ones(8192)
    text = str(double.explain(z.partition(1024), x[::2]))
    assert "yes tiles to units: a cube of" in text and not z.numpy().any()
    if not client.name.startswith("cpu"):
        assert "`z` moves 16 bytes at a time" in text and "no  wide accesses: `x`" in text
