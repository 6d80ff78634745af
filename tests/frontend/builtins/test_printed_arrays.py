"""`print` of an array gives NumPy's text."""

import numpy as np

from cubepy import ABSOLUTE_POS, Array, Tensor, Vector, cube, f32


def printed(client, capsys, kernel, *args):
    kernel.launch(client, 1, 1, *args)
    client.sync()
    return capsys.readouterr().out


def test_each_units_row_is_one_line(client, capsys):
    @cube(launch=True)
    def kernel(t: Tensor[f32]):
        print(ABSOLUTE_POS, t[ABSOLUTE_POS])

    t = np.arange(12, dtype=np.float32).reshape(3, 4) / 4 - 1
    kernel.launch(client, 1, 3, t)
    client.sync()
    assert sorted(capsys.readouterr().out.splitlines()) == [f"{n} {t[n]}" for n in range(3)]


def test_a_large_array_shows_the_ends_of_its_axes(interpreter, capsys):
    @cube(launch=True)
    def kernel(t: Tensor):
        print(t)

    for shape in (0,), (64,), (65,), (2, 0), (8, 8), (30, 5), (7, 11), (5, 3, 9), ():
        t = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) - 3
        with np.printoptions(threshold=64, edgeitems=3 if t.ndim < 3 else 2):
            right = f"{t}\n"
        assert printed(interpreter, capsys, kernel, np.asarray(t)) == right


def test_expressions_own_arrays_vectors_and_complex_items(interpreter, capsys):
    def show(vs, z):
        print(f"{z}{z.real > 1}", vs, np.outer(vs[0], vs[1]), sep="|")

    @cube(launch=True)
    def kernel(vs: Array[Vector[f32, 2]], z: Array):
        show(vs, z)

    args = np.array([[1, 2.5], [3, 4]], np.float32), np.array([1 + 2j, 3.5], np.complex64)
    found = printed(interpreter, capsys, kernel, *args)
    show(*args)
    assert found == capsys.readouterr().out
