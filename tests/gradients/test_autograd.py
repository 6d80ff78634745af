"""Launches and library calls that PyTorch's autograd records."""

import math

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, F, GradientError, Tensor, cube, kernels

torch = pytest.importorskip("torch")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def on_the_cpu_client(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("CUBEPY_DEVICE", "cpu")


@cube(launch=True)
def scaled_sine(x: Tensor[F], w: Tensor[F], out: Tensor[F]):
    out[ABSOLUTE_POS] = math.sin(x[ABSOLUTE_POS]) * w[ABSOLUTE_POS]


@cube(launch=True)
def descend(w: Array[F], slope: Array[F]):
    w[ABSOLUTE_POS] -= slope[ABSOLUTE_POS]


def leaf(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, dtype=torch.float64, generator=generator).to(DEVICE).requires_grad_()


def launched(x, w, out=None):
    out = torch.empty(len(x), dtype=x.dtype, device=x.device) if out is None else out
    scaled_sine.forall(len(x))(x, w, out)
    return out


def in_torch(x, w, out=None):
    return x.sin() * w if out is None else out.copy_(x.clone().sin() * w.clone())


def plain(f, x):
    return f(x[0], x[1] * 2)


def overlapping(f, x):
    return f(x[0, 1:], x[0, :-1]) + f(x[:, 0], x[:, 1]).sum() + f(x[1, 1:], x[1, 1:].detach())


def broadcast(f, x):
    return f(x[0], x[1, :1].expand(4))


def in_place(f, x):
    state, other = x * 1, torch.zeros_like(x[0])
    for _ in range(2):
        f(state[0], state[1], other)
        f(other, other, state[0])
    f(state[:, 1], state[:, 2], state[:, 0])
    f(state[1], state[1], state[1])
    return state


def overwritten_by_constants(f, x):
    state = x * x
    f(x[0].detach(), x[1].detach(), state[0])
    return state


@pytest.mark.parametrize(
    "program", [plain, overlapping, broadcast, in_place, overwritten_by_constants]
)
def test_gradients_are_torchs_own(program):
    x = leaf(2, 4)
    found, expected = (program(f, x) for f in (launched, in_torch))
    torch.testing.assert_close(found, expected)
    seed = torch.rand_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, seed) for y in (found, expected)))


def test_gradcheck_and_func_grad():
    x, w = leaf(3), leaf(1, 3)[0].detach().requires_grad_()
    assert torch.autograd.gradcheck(launched, (x, w))
    for program in (plain, in_place):
        found, expected = (
            torch.func.grad(lambda x, f=f, program=program: program(f, x).sum())(
                leaf(2, 4).detach()
            )
            for f in (launched, in_torch)
        )
        torch.testing.assert_close(found, expected)


def test_other_derivatives_are_refused():
    x = leaf(3)
    (slope,) = torch.autograd.grad(launched(x, x).sum() + (x * x).sum(), x, create_graph=True)
    with pytest.raises(GradientError, match="second derivative"):
        slope.sum().backward()
    first = torch.func.grad(lambda x: launched(x, x).sum())
    with pytest.raises(GradientError, match="second derivative"):
        torch.func.grad(lambda x: first(x).sum())(x.detach())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(GradientError, match="forward"):
        launched(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), x.detach())


def test_a_step_of_an_optimiser_is_not_recorded_but_is_noticed():
    w = leaf(3)
    before, out = w.detach().clone(), launched(w, w)
    descend.forall(3)(w, torch.ones_like(w))
    assert w.is_leaf and torch.equal(w, before - 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with torch.no_grad():
        assert not launched(w, w).requires_grad


def test_a_value_may_pass_through_cubepys_tensors():
    x, client = leaf(3), cubepy.client(DEVICE)
    first, second, out = client.empty(3, "f8"), client.empty(3, "f8"), torch.empty_like(x)
    scaled_sine.forall(3)(cubepy.from_dlpack(x), cubepy.from_dlpack(x), first)
    scaled_sine.forall(3)(first, client.array(first), second)
    scaled_sine.forall(3)(second, x, out)
    middle = in_torch(x, x)
    expected = in_torch(in_torch(middle, middle), x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, expected)))
    del first, second
    assert not cubepy.runtime.recording.recorders  # so later launches cost no more


def test_a_view_may_be_made_before_its_tensor_needs_a_gradient():
    x, out = leaf(3).detach(), torch.empty(3, dtype=torch.float64, device=DEVICE)
    views = cubepy.from_dlpack(x)[:], cubepy.from_dlpack(x), cubepy.from_dlpack(out)
    scaled_sine.forall(3)(*views)
    x.requires_grad_()
    scaled_sine.forall(3)(*views)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, in_torch(x, x))))


def test_a_value_that_comes_back_as_a_constant_is_an_error_once():
    x = leaf(3)
    scaled_sine.forall(3)(x, x, middle := cubepy.client(DEVICE).empty(3, "f8"))
    loss = (torch.from_dlpack(middle) * x).sum()
    with pytest.raises(GradientError, match="left autograd's graph"):
        loss.backward()
    with torch.no_grad():
        constant = torch.from_dlpack(middle)
    torch.testing.assert_close(torch.autograd.grad((constant * x).sum(), x)[0], constant)


def test_a_library_call_gives_torchs_tensor_only_when_it_is_recorded():
    x, out = leaf(2, 4), torch.empty(2, dtype=torch.float64, device=DEVICE)
    assert isinstance(kernels.softmax(x.detach()), cubepy.Tensor)
    assert kernels.sum(kernels.softmax(x) * x, 1, out=out) is out
    expected = (x.softmax(1) * x).sum(1)
    torch.testing.assert_close(*(torch.autograd.grad(y[0], x) for y in (out, expected)))


def test_a_tape_and_autograd_together():
    x = leaf(1)
    with cubepy.Tape() as tape:
        out = launched(x, x)
    expected = x.sin() + x * x.cos()
    torch.testing.assert_close(torch.autograd.grad(out, x)[0], expected)
    np.testing.assert_allclose(tape.gradient(out, [x])[0].numpy(), expected.detach().cpu())


@pytest.fixture(scope="module")
def operator():
    @cubepy.torch.custom_op("cubepy_tests::derived", backward="auto")
    def derived(x: torch.Tensor, w: torch.Tensor, factor: float = 1.0) -> torch.Tensor:
        return launched(x * factor, w).exp()

    return derived


def test_a_derived_backward(operator):
    x, w = leaf(3), leaf(1, 3)[0].detach()
    assert torch.autograd.gradcheck(operator, (x, w.clone().requires_grad_()))
    expected = torch.autograd.grad(in_torch(2 * x, w).exp().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(operator(x, w, 2.0).sum(), x), expected)
    compiled = torch.compile(
        lambda x: operator(x, w, 2.0).sum(), backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), expected)
    (slope,) = torch.autograd.grad(operator(x, w).sum(), x, create_graph=True)
    with pytest.raises(cubepy.LaunchError, match="cannot be differentiated"):
        slope.sum().backward()


def test_a_written_view_whose_base_reaches_another_argument():
    x = leaf(4)
    y = x * 1
    launched(y[:2], y[2:], y[:2])
    expected = torch.autograd.grad((x[:2].sin() * x[2:] + x[2:]).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_an_output_may_be_reused_if_it_is_wholly_overwritten():
    x = leaf(4)
    out = torch.empty_like(x)
    for _ in range(2):
        (found,) = torch.autograd.grad(launched(x, x, out).sum(), x)
        torch.testing.assert_close(found, x.sin() + x * x.cos())
    with pytest.raises(GradientError, match="detach_"):
        launched(x[:2], x[:2], out[:2])
        out.sum().backward()


def test_a_look_at_the_items_leaves_the_gradient_alone():
    x = leaf(4)
    own = launched(x, x, cubepy.from_dlpack(x).client.empty(4, "f8"))
    assert own.tolist()[0] == own[0].item() and str(own)
    with torch.no_grad():
        own.numpy()
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [1] * 4


@pytest.mark.parametrize(
    "leave",
    [
        torch.from_dlpack,
        lambda t: leaf(4).new_tensor(t.numpy()),
        lambda t: leaf(4).new_tensor(t.client.read(t)[0]),
    ],
)
def test_an_export_spoils_the_gradient_of_an_earlier_result(leave):
    y = leaf(4) * 2
    z = y + 1
    own = cubepy.from_dlpack(z).client.empty(4, "f8")
    escaped = leave(launched(z, z, own))
    with pytest.raises(GradientError, match="left autograd's graph"):
        torch.autograd.grad((escaped + y).sum(), y)


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * 2])
def test_an_input_that_the_loss_reaches_only_through_an_export_gets_no_zeros(source):
    x, other = source(leaf(4)), leaf(4)
    escaped = torch.from_dlpack(launched(x, x, cubepy.from_dlpack(x).client.empty(4, "f8")))
    with pytest.raises(GradientError, match="left autograd's graph"):
        torch.autograd.grad((escaped + other).sum(), x, materialize_grads=True)


def test_a_second_derivative_is_refused_whatever_the_operator_has_saved():
    @cubepy.torch.custom_op(
        "gradients::saves_a_copy",
        backward=lambda ctx, grad: launched(grad.contiguous(), ctx.saved_tensors[0]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0] + 1),
    )
    def operator(x: torch.Tensor) -> torch.Tensor:
        return launched(x, x)

    x = leaf(4)
    (slope,) = torch.autograd.grad((operator(x) + x * x).sum(), x, create_graph=True)
    with pytest.raises(cubepy.LaunchError, match="cannot be differentiated"):
        torch.autograd.grad(slope.sum(), x, materialize_grads=True)


@pytest.mark.parametrize("backward", [None, lambda _, grad: grad])
def test_forward_mode_is_refused_only_where_a_tangent_enters_an_operator(backward):
    @cubepy.torch.custom_op(f"gradients::forward_{bool(backward)}", backward=backward)
    def operator(x: torch.Tensor) -> torch.Tensor:
        return launched(x, x)

    x, constant = leaf(4).detach(), leaf(4).detach()
    for function in (operator, getattr(torch.ops.gradients, f"forward_{bool(backward)}")):
        with pytest.raises(GradientError, match="forward mode"):
            torch.func.jvp(function, (x,), (x,))
    _, tangent = torch.func.jvp(lambda y: y * operator(constant), (x,), (x,))
    torch.testing.assert_close(tangent, x * constant * constant.sin())


def test_torch_func_on_a_derived_operator():
    @cubepy.torch.custom_op("gradients::transformed", backward="auto")
    def operator(x: torch.Tensor) -> torch.Tensor:
        return launched(x, x)

    x = leaf(4).detach()
    torch.testing.assert_close(torch.func.jacrev(operator)(x), (x.sin() + x * x.cos()).diag())
    with pytest.raises(GradientError, match="forward mode"):
        torch.func.jvp(operator, (x,), (x,))
