import pytest

from cubepy import ABSOLUTE_POS, Array, LaunchError, cube, i32
from cubepy.launch import dispatch
from tests.tools import ints, run


class Scaler:
    def __init__(self, gain):
        self.gain = gain

    @cube(launch=True)
    def apply(self, x: Array[i32], offset: int = 0):
        x[ABSOLUTE_POS] = x[ABSOLUTE_POS] * self.gain + offset

    @cube(launch=True)
    def twice(self, x: Array[i32]):
        self.apply(x)
        self.apply(x, 1)

    @cube(launch=True)
    def clear(x: Array[i32]):
        x[ABSOLUTE_POS] = 0


def test_a_kernel_can_be_a_method(client):
    double, triple, x = Scaler(2), Scaler(3), client.array(ints(1, 2))
    double.apply[1, 2](x)
    triple.apply.forall(2)(x, offset=1)
    double.gain = 10
    double.apply.launch(client, 1, 2, x)
    assert x.numpy().tolist() == [70, 130]
    double.clear[1, 1](x)
    assert x.numpy().tolist() == [0, 130]
    with pytest.raises(LaunchError, match=r"missing .* 'x'"):
        double.apply[1, 2]()


@pytest.mark.only("debug")
def test_one_method_calls_another_and_is_compiled_once(client, monkeypatch):
    scaler = Scaler(3)
    assert run(client, scaler.twice, ints(2))[0][0] == 19
    monkeypatch.delattr(dispatch, "Compilation")
    assert run(client, scaler.twice, ints(1))[0][0] == 10
