from cubepy import ABSOLUTE_POS, Array, cube, f16, f32, i8, u64, vector
from tests.tools import floats, run


def test_print_shows_what_python_would(client, capsys):
    @cube(launch=True)
    def kernel(x: Array[f32], n: int):
        v = x[0]
        print("v", v, f"{v:6.2f}|{n:#x}|{n > 3}", i8(n) - 20, f16(v), u64(n) << 60, sep="; ")
        print((n, v), vector(v, 2.0), '%s {0} "\\', end="!\n")

    run(client, kernel, floats(0.1), 10)
    assert capsys.readouterr().out == (
        f'v; 0.1;   0.10|0xa|True; -10; 0.1; {10 << 60}\n(10, 0.1) [0.1, 2.0] %s {{0}} "\\!\n'
    )


def test_every_unit_prints_whole_lines(client, capsys):
    @cube(launch=True)
    def kernel():
        if ABSOLUTE_POS % 2:
            print("unit", ABSOLUTE_POS)

    kernel.launch(client, 3, 50)
    client.sync()
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(
        f"unit {n}" for n in range(1, 150, 2)
    )
