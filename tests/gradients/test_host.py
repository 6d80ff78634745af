"""Work on the host between a tape's launches: a gradient is refused if it could flow there."""

import types

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, GradientError, Tape, cube, f32, kernels, stop_gradient
from tests.gradients.checking import floats

FACTOR = 1.0


@cube(launch=True)
def multiply(x: Array[f32], y: Array[f32], out: Array[f32]):
    out[ABSOLUTE_POS] = x[ABSOLUTE_POS] * y[ABSOLUTE_POS]


@cube(launch=True)
def scale(x: Array[f32], factor: f32):
    x[ABSOLUTE_POS] *= factor


@cube(launch=True)
def scale_by_a_global(x: Array[f32]):
    x[ABSOLUTE_POS] *= FACTOR


def as_a_new_tensor(x, out):
    multiply.forall(3)(x, x.client.array(np.sin(x.numpy())), out)


def as_an_array(x, out):
    multiply.forall(3)(x, np.asarray(x) * 2, out)


def as_a_list(x, out):
    out.copy_from([v * v for v in x.tolist()])


def as_a_number(x, out):
    scale.forall(3)(out.copy_from(x), 2 * x[0].item())


def as_a_fill(x, out):
    out.fill(float(x[0]))


def as_a_global(x, out):
    globals()["FACTOR"] = float(x.client.read(x)[0][0])
    scale_by_a_global.forall(3)(out.copy_from(x))


def as_an_option(x, out):
    kernels.rms_norm(x, eps=x[0].item(), out=out)


def as_the_same_value_as_before(x, out):
    factor = 1.0
    for _ in range(2):
        scale.forall(3)(out.copy_from(x), factor)
        factor = x[0].item()


@pytest.mark.parametrize(
    "program",
    [
        *(as_a_new_tensor, as_an_array, as_a_list, as_a_number, as_a_fill, as_a_global),
        *(as_an_option, as_the_same_value_as_before),
    ],
)
def test_what_is_read_and_comes_back_is_refused_at_the_read(client, program):
    x, out = client.ones(3), client.empty(3)
    with Tape() as tape:
        program(x, out)
    with pytest.raises(GradientError, match="the host gets") as raised:
        tape.gradient(out, [x], floats(3))
    assert raised.value.location.function == program.__name__


def test_reads_that_cannot_come_back_are_harmless(client):
    x, out, other, factor, frames = (
        client.ones(3),
        client.empty(3),
        client.ones(3),
        float("0.5"),
        [],
    )
    settings = types.SimpleNamespace(factor=4 * factor)
    with Tape() as tape:
        scale.forall(3)(out.copy_from(x), other[0].item())  # it has no gradient
        for _ in range(3):
            frames.append(out.numpy())
            scale.forall(3)(out, factor)
            scale.forall(3)(out, 2.0)
            scale.forall(3)(out, settings.factor)
            other.fill(0.0)
            multiply.forall(3)(out, x, other)
        loss = kernels.sum(other)
        scale.forall(3)(out, loss.item())  # the target does not depend on it
    assert tape.gradient(loss, [x])[0].tolist() == [16] * 3


def test_text_comparisons_integers_and_constants_are_no_reads(client):
    x, out = client.full(3, 2.0), client.empty(3)
    with Tape() as tape:
        assert f"{x} {x[0]:.1f}" and x[0] > 1 and x[0] and int(x[0]) == 2
        multiply.forall(3)(x, stop_gradient(x), out)
        scale.forall(3)(out, stop_gradient(x)[0].item() + 1)
    assert tape.gradient(out, [x], np.ones(3))[0].tolist() == [6] * 3


def test_a_checkpoint_repeats_a_constant_from_what_it_began_with(client):
    x = client.full(3, 2.0)
    with Tape() as tape:
        for _ in range(2):
            tape.checkpoint(lambda: multiply.forall(3)(x, stop_gradient(x), x))
    assert tape.gradient(x, [x], np.ones(3))[0].tolist() == [8] * 3


@pytest.mark.parametrize("is_of_the_source", [False, True])
def test_numpy_s_work_between_launches_is_refused(client, is_of_the_source):
    x, square, out = floats(3), np.empty(3, "f4"), np.empty(3, "f4")
    with Tape() as tape:
        multiply.forall(3, client=client)(x, x, square)
        multiply.forall(3, client=client)(x, np.sin(x if is_of_the_source else square)[:], out)
    with pytest.raises(GradientError, match="NumPy made this array"):
        tape.gradient(out, [x], floats(3))


def test_numpy_s_outputs_constants_and_older_arrays_are_taken(client):
    with Tape():
        older = np.full(3, 3, "f4")
    for _ in range(3):
        with Tape() as tape:
            x, first, out = np.full(3, 2, "f4"), np.empty(3, "f4"), np.zeros(3, "f4")
            multiply.forall(3, client=client)(x, stop_gradient(np.sqrt(x * x)), first)
            multiply.forall(3, client=client)(first, older, out)
        assert tape.gradient(out, [x], np.ones(3))[0].tolist() == [6] * 3


def test_new_zeros_are_an_output_only_if_they_are_written(client):
    x = np.zeros(3, "f4")
    with Tape() as tape:
        scale.forall(3, client=client)(x, 2.0)
        multiply.forall(2, client=client)(x, stop_gradient(x + 1), partly := np.zeros(3, "f4"))
        multiply.forall(3, client=client)(stop_gradient(x + 1), np.sin(x), out := np.zeros(3, "f4"))
    assert tape.gradient(partly, [x], np.ones(3))[0].tolist() == [2, 2, 0]
    with pytest.raises(GradientError, match="NumPy made this array"):
        tape.gradient(out, [x], np.ones(3))


def test_the_library_takes_numpy_s_arrays(client):
    x, out = floats(3, 2), np.empty((2, 3), "f4")
    with Tape() as tape:
        kernels.transpose(x, out=out)
    np.testing.assert_array_equal(tape.gradient(out, [x], floats(2, 3))[0], floats(2, 3).T)


def test_a_source_that_is_also_a_global_or_passed_by_value_is_refused(client):
    x, first, second = floats(3), client.empty(1), client.empty(1)

    @cube(launch=True)
    def reads_it_twice(tensor: Array[f32], out: Array[f32]):
        out[0] = tensor[0] * x[1]

    @cube(launch=True)
    def takes_it_twice(tensor: Array[f32], vector: cubepy.Vector[f32, 3], out: Array[f32]):
        out[0] = tensor[0] * vector[1]

    with Tape() as tape:
        reads_it_twice.forall(1)(x, first)
        takes_it_twice.forall(1)(x, x, second)
    for target, reason in ((first, "as a global"), (second, "passes by value")):
        with pytest.raises(GradientError, match=reason):
            tape.gradient(target, [x])


def test_numpy_s_work_on_a_shared_tensor_is_refused():
    x, out = (cubepy.client("cpu").ones(3) for _ in range(2))
    view = np.from_dlpack(x)
    with Tape() as tape:
        multiply.forall(3)(x, cubepy.from_dlpack(view * 2), out)
    with pytest.raises(GradientError, match="NumPy made this array"):
        tape.gradient(out, [x], floats(3))


@pytest.mark.parametrize(
    ("work", "is_refused"),
    [
        (lambda x, spare: x.sin(), True),
        (lambda x, spare: spare.add_(x), True),
        (lambda x, spare: spare.__setitem__(0, x[1]) or spare, True),
        (lambda x, spare: spare.fill_(x.sum().item()), True),
        (lambda x, spare: spare.sqrt() * len(x.view(3).contiguous()) / x.shape[0], False),
        (lambda x, spare: x.new_ones(3) * stop_gradient(x), False),
    ],
)
def test_torch_s_work_between_launches(work, is_refused):
    torch = pytest.importorskip("torch")
    x, spare, launch = torch.ones(3), torch.ones(3), multiply.forall(3, client="cpu")
    with Tape() as tape:
        launch(x, x, square := torch.empty_like(x))
        launch(square, work(square, spare), out := torch.empty_like(x))
    if is_refused:
        with pytest.raises(GradientError, match="torch computes with"):
            tape.gradient(out, [x], np.ones(3))
    else:
        assert tape.gradient(out, [x], np.ones(3))[0].tolist() == [2] * 3


@pytest.mark.parametrize("has_torch_s_work", [False, True])
def test_an_operator_under_a_tape(has_torch_s_work):
    torch = pytest.importorskip("torch")

    @cubepy.torch.custom_op(f"gradients::taped_{has_torch_s_work}")
    def square(x: torch.Tensor) -> torch.Tensor:
        multiply.forall(3)(x, x * 1 if has_torch_s_work else x, out := torch.empty_like(x))
        return out

    x = torch.full([3], 2.0)
    with Tape() as tape:
        out = square(square(x))
    if has_torch_s_work:
        with pytest.raises(GradientError, match="torch computes with"):
            tape.gradient(out, [x], np.ones(3))
    else:
        assert tape.gradient(out, [x], np.ones(3))[0].tolist() == [32] * 3
