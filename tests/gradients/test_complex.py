"""Complex functions on the two axes, where their code takes special paths."""

import cmath

import numpy as np
import pytest

from cubepy import ABSOLUTE_POS, Tape, Tensor, c128, cube, tile

POINTS = np.array([0.5, 0.5j, -0.5j, 0.3 - 0.4j])
ON_CUTS = np.array([2, -2, complex(2, -0.0), -0.5, 2j, complex(-0.0, 2)])
NAMES = "exp exp2 expm1 log log10 log1p sqrt sin cos tan sinh cosh tanh"
INVERSES = "arcsin arccos arctan arcsinh arccosh arctanh"
FUNCTIONS = [getattr(np, name) for name in f"{NAMES} {INVERSES}".split()] + [
    lambda z: z**z,
    lambda z: (z + 3) ** (z - 0.5),
    lambda z: (z + 3) ** 1.5,
]


def slopes(function, z):
    """By differences along the axis that `z` is on, so that no cut is crossed."""
    along = np.where(z.imag == 0, 1, 1j)
    ahead, behind = z.copy(), z.copy()
    for moved, step in ((ahead, 1e-6), (behind, -1e-6)):
        moved.real[along == 1] += step
        moved.imag[along != 1] += step
    return (function(ahead) - function(behind)) / (2e-6 * along)


@pytest.mark.only("debug")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_on_the_axes_and_on_both_sides_of_cuts(client, function):
    @cube(launch=True)
    def apply(z: Tensor[c128], out: Tensor[c128]):
        out[ABSOLUTE_POS] = function(z[ABSOLUTE_POS])

    points = np.concatenate([POINTS, ON_CUTS])
    z, out = client.array(points), client.empty(len(points), c128)
    with Tape() as tape:
        apply.forall(len(points))(z, out)
    (found,) = tape.gradient(out, [z], np.full(len(points), 1 + 2j))
    np.testing.assert_allclose(found, (1 + 2j) * slopes(function, points).conj(), 1e-6, 1e-8)


@pytest.mark.only("debug")
def test_a_tile_with_an_unused_root_of_zero(client):
    @tile.kernel
    def roots(out: tile.Partition[c128], z: Tensor[c128]):
        out.store(cmath.sqrt(tile.load_like(z, out)))

    z, out = client.array([4, 0], c128), client.empty(2, c128)
    with Tape() as tape:
        roots(out.partition((2,)), z)
    assert tape.gradient(out, [z], [1j, 0])[0].tolist() == [0.25j, 0]
