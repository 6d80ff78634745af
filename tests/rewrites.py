"""What the tests of the GPU rewrites share."""

import numpy as np


def small_numbers(*shape, dtype=np.float32, seed=0):
    """Whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-8, 9, shape).astype(dtype)


def cubes(units, dim=64):
    return -(-units // dim), dim


def launch(kernel, geometry, *args, fires, checked=True):
    """Launches, having made sure that exactly these rewrites apply."""
    launcher = kernel.configure(*geometry, checked=checked)
    explanation = launcher.explain(*args)
    assert set(explanation.fired) == set(fires), explanation
    launcher(*args)


def refusal(kernel, geometry, *args, rewrite):
    """The reason that a rewrite does not apply, and the source line that it blames."""
    notes = kernel.explain(*geometry, *args).notes
    note = next(note for note in notes if note.rewrite == rewrite and not note.fired)
    return note.reason, note.location and note.location.text.strip()
