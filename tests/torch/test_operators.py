"""Each test runs on CPU tensors for the client `cpu`, and on CUDA tensors for `cuda`."""

import concurrent.futures
import gc
import math
import weakref

import numpy as np
import pytest

import cubepy
from cubepy import ABSOLUTE_POS, Array, Comptime, F, Tensor, cube, tile
from cubepy.kernels import fft_stages, fourier
from tests.tools import python

torch = pytest.importorskip("torch")
custom_op = cubepy.torch.custom_op
pytestmark = pytest.mark.only("cpu", "cuda")


@pytest.fixture
def device(client, monkeypatch):
    monkeypatch.delenv("CUBEPY_DEVICE", raising=False)
    torch._dynamo.reset()
    return torch.device(client.name.partition(":")[0])


@cube(launch=True)
def swish_kernel(x: Array[F], out: Array[F], beta: float, n: int):
    if ABSOLUTE_POS < n:
        v = x[ABSOLUTE_POS]
        out[ABSOLUTE_POS] = v / (1 + math.exp(-beta * v))


@cube(launch=True)
def swish_slope(grad: Array[F], x: Array[F], out: Array[F], beta: float):
    v = beta * x[ABSOLUTE_POS]
    s = 1 / (1 + math.exp(-v))
    out[ABSOLUTE_POS] = grad[ABSOLUTE_POS] * (s + v * s * (1 - s))


def swish_backward(ctx, grad):
    out = grad.new_empty(ctx.shape)
    swish_slope.forall(out.numel())(
        grad.contiguous(), ctx.saved_tensors[0].contiguous(), out, ctx.beta
    )
    return out, None


def save(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.beta, ctx.shape = inputs[1], output.shape


@custom_op("tests::swish", backward=swish_backward, setup_context=save)
def swish(x: torch.Tensor, beta: float) -> torch.Tensor:
    out = x.new_empty(x.shape)
    swish_kernel[(x.numel() + 63) // 64, 64](x.contiguous(), out, beta, x.numel())
    return out


def expected_swish(x, beta):
    return x * torch.sigmoid(beta * x)


@cube(launch=True)
def add_rows(x: Tensor[F], by: Array[F], columns: Comptime[int]):
    for column in range(columns):
        x[ABSOLUTE_POS, column] += by[column]


@custom_op("tests::shift_", mutates_args=["x"])
def shift_(x: torch.Tensor, by: torch.Tensor) -> None:
    add_rows.forall(x.shape[0])(x, by, x.shape[1])


@tile.kernel
def tile_add(z: tile.Partition[F], x: Tensor[F], y: Tensor[F]):
    z.store(tile.load_like(x, z) + tile.load_like(y, z))


@custom_op("tests::add_three")
def add_three(xs: list[torch.Tensor], *, width: int = 32) -> torch.Tensor:
    """By way of cubepy's own tensors, a partition and a tile kernel."""
    out = torch.empty_like(xs[0])
    between = cubepy.client().zeros(out.shape)
    tile_add(between.partition(width), xs[0], xs[1])
    tile_add(cubepy.from_dlpack(out).partition(width), between, xs[2])
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_an_operator_gives_what_torch_does(client, device, dtype):
    x = torch.linspace(-3, 3, 210, dtype=dtype, device=device).reshape(30, 7).T
    tolerance = 8 * torch.finfo(dtype).eps
    for operator in (swish, torch.ops.tests.swish):
        found = operator(x, 1.5)
        torch.testing.assert_close(found, expected_swish(x, 1.5), rtol=tolerance, atol=tolerance)
    assert swish(x[:0], 1.5).shape == (0, 30)


def test_its_backward_agrees_with_finite_differences(client, device):
    x = torch.linspace(-2, 2, 6, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: swish(x, 0.75), [x])


def test_opcheck(client, device):
    x = torch.randn(5, 3, device=device)
    for operator, args in [
        (swish, (x.clone().requires_grad_(), 2.0)),
        (shift_, (x, torch.randn(3, device=device))),
        (add_three, ([*torch.randn(3, 70, device=device).clone().unbind()],)),
    ]:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def model(x, by):
    y = swish(x * 2, 0.5)
    moved = x.detach().clone()
    shift_(moved, by)
    flat = moved.flatten()
    return y.sum() + (x.flatten() * add_three([flat, flat, flat])).sum()


def check_model(compiled, device, rows, columns):
    x = torch.randn(rows, columns, device=device, requires_grad=True)
    by = torch.randn(columns, device=device)
    found = compiled(x, by)
    expected = expected_swish(x * 2, 0.5).sum() + (x * 3 * (x.detach() + by)).sum()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(y, x)[0] for y in (found, expected)))


def test_one_compiled_graph_serves_all_shapes(client, device):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    check_model(compiled, device, 5, 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_model(compiled, device, 70, 4)


@pytest.mark.large
def test_inductor(client, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # it overlooks edits to a backward
    mode = "reduce-overhead" if device.type == "cuda" else None  # with CUDA graphs
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(4):
        check_model(compiled, device, 70, 4)


def test_export_and_meta_tensors(client, device):
    class Module(torch.nn.Module):
        def forward(self, x):
            return swish(x, 1.0)

    sizes = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(
        Module(), (torch.ones(4, 3, device=device),), None, dynamic_shapes=sizes
    )
    x = torch.randn(9, 3, device=device)
    torch.testing.assert_close(program.module()(x), expected_swish(x, 1.0))
    assert add_three([torch.empty(1 << 33, device="meta")] * 3).shape == (1 << 33,)


def test_a_kernel_cannot_write_an_argument_that_is_not_declared(client, device):
    @custom_op("tests::sneaky")
    def sneaky(x: torch.Tensor, by: torch.Tensor) -> None:
        add_rows.forall(1)(x[1:], by, 2)

    x = torch.zeros(2, 2, device=device)
    with pytest.raises(cubepy.LaunchError, match=r"(?s)writes `x` of add_rows.*mutates_args"):
        sneaky(x, torch.ones(2, device=device))
    assert not x.any()
    shift_(x.fill_(1)[1:], x[0])  # one storage, of which a part is declared
    assert x.tolist() == [[1, 1], [2, 2]]


def test_a_fault_names_the_kernels_line(client, device):
    with pytest.raises(IndexError, match=r"(?s)add_rows.*test_operators\.py"):
        shift_(torch.zeros(2, 3, device=device), torch.zeros(2, device=device))
        client.sync()


def test_an_operator_that_reads_items_needs_its_own_fake(client, device):
    @custom_op("tests::by_the_host")
    def by_the_host(x: torch.Tensor) -> torch.Tensor:
        return torch.from_dlpack(cubepy.client().array(cubepy.from_dlpack(x).numpy() + 1))

    x = torch.zeros(3, device=device)
    assert by_the_host(x).tolist() == [1, 1, 1]
    with pytest.raises(cubepy.LaunchError, match=r"by_the_host reads.*register_fake"):
        by_the_host(x.to("meta"))
    by_the_host.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: by_the_host(x) * 2, fullgraph=True, backend="aot_eager")
    assert compiled(x).tolist() == [2, 2, 2]


def bare(x):
    out = torch.empty_like(x)
    swish_kernel[1, 64](x * 2, out, 1.0, 3)
    return out + 1


def test_a_bare_launch_or_library_call_breaks_the_graph(client, device, monkeypatch):
    monkeypatch.setenv("CUBEPY_DEVICE", client.name)  # where a call on the host's arrays runs

    def both(x):
        sums = cubepy.kernels.cumsum(cubepy.from_dlpack(bare(x)))
        return torch.from_dlpack(sums) + torch.from_dlpack(cubepy.kernels.max(x * 3)).to(device)

    compiled = torch.compile(both, backend="eager")
    for x in torch.randn(2, 3, device=device):
        expected = (expected_swish(x * 2, 1.0) + 1).cumsum(0) + x.max() * 3
        torch.testing.assert_close(compiled(x), expected)


def test_a_bare_launch_cannot_be_traced(client, device):
    with torch._subclasses.FakeTensorMode(), pytest.raises(ValueError, match="custom_op"):
        bare(torch.empty(3, device=device))


def test_mistakes_in_a_definition():
    with pytest.raises(ValueError, match="namespace::name"):
        custom_op("swish")
    with pytest.raises(ValueError, match="namespace::name"):
        custom_op(model)
    with pytest.raises(TypeError, match="Python function that launches"):
        custom_op("tests::direct")(swish_kernel)
    with pytest.raises(cubepy.LaunchError, match="type annotation"):
        custom_op("tests::bare")(model)


def test_torch_stays_optional():
    done = python(
        "-c",
        "import sys, cubepy; assert 'torch' not in sys.modules; sys.modules['torch'] = None\n"
        "cubepy.torch",
    )
    assert "cubepy.torch needs PyTorch: pip install torch" in done.stderr


def test_cuda_graph_capture(client, device):
    if device.type != "cuda":
        pytest.skip("torch captures graphs only on CUDA")
    x, graph = torch.zeros(300, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the tile kernel compiles here, for a width not seen before
        y = add_three([swish(x, 1.0), x, x], width=128)
    bystanders = [client.zeros(300) for _ in range(8)]
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, expected_swish(x, 1.0) + 2 * x)
    assert not np.any(client.read(*bystanders))


def test_library_calls_are_captured_only_in_an_operator(client, device):
    if device.type != "cuda":
        pytest.skip("torch captures graphs only on CUDA")

    @custom_op("tests::spectrum")
    def spectrum(x: torch.Tensor) -> torch.Tensor:
        return cubepy.kernels.fft(cubepy.kernels.softmax(x))

    x, graph = torch.zeros(3, 19, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(cubepy.DeviceError, match="cannot capture a library call"):
            cubepy.kernels.softmax(x, out=x)
        y = spectrum(x)  # its tables are made here
    fourier._chirps.cache_clear()
    fft_stages._table.cache_clear()
    bystanders = [client.zeros(100) for _ in range(20)]
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, torch.fft.fft(x.softmax(1)))
    del bystanders


def test_an_operator_is_in_order_with_torchs_stream(client, device):
    if device.type != "cuda":
        pytest.skip("only CUDA has streams")
    with torch.cuda.stream(torch.cuda.Stream()), client.stream():
        x = torch.zeros(300, device=device)
        for value in (3, 4):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            assert add_three([x, x, x]).tolist() == [3 * value] * 300


def test_the_librarys_functions_in_an_operator(client, device):
    @custom_op("tests::scores")
    def scores(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        out = q.new_empty(q.shape[0], k.shape[0])
        cubepy.kernels.softmax(cubepy.kernels.matmul(q, k.T), out=out)
        return out

    compiled = torch.compile(scores, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        q, k = torch.randn(rows, 8, device=device), torch.randn(7, 8, device=device)
        torch.testing.assert_close(compiled(q, k), torch.softmax(q @ k.T, -1))


def test_each_thread_gets_its_own_faults():
    def call(length):
        try:
            shift_(x := torch.zeros(2, 3), torch.ones(length))
        except IndexError:
            return None
        return x.sum().item()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, [2, 3] * 50)) == [None, 6] * 50


def test_returning_cubepys_tensors(client, device):
    @custom_op("tests::both", device_types=["cpu", "cuda"])
    def both(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return cubepy.kernels.sum(x, axis=1), cubepy.from_dlpack(x).T

    compiled = torch.compile(
        lambda x: both(x)[0] + both(x)[1], fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows in (5, 9):
        x = torch.randn(rows, 8, device=device)
        torch.testing.assert_close(compiled(x), x.sum(1) + x.T)
    torch.library.opcheck(both, (x,))


@pytest.mark.parametrize("launches", [False, True])
def test_a_backward_with_the_default_context(client, device, launches):
    def forward(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        return a * a + b + c

    def backward(ctx, grad):
        slope = grad * ctx.saved_tensors[0]
        if launches:
            tile_add(cubepy.from_dlpack(out := torch.empty_like(slope)).partition(4), slope, slope)
        return out if launches else 2 * slope, grad, grad if ctx.needs_input_grad[2] else None

    operator = custom_op("tests::shared_gradients", forward)
    operator.register_autograd(backward)
    compiled = torch.compile(operator, fullgraph=True, backend="aot_eager")
    for function in (operator, compiled):
        a, b = (torch.randn(6, device=device, requires_grad=True) for _ in "ab")
        found = torch.autograd.grad(3 * function(a, b, b.detach()).sum(), [a, b])
        torch.testing.assert_close(found, (6 * a, torch.full_like(b, 3)))
    if not launches:
        assert torch.autograd.gradgradcheck(operator, [a.double(), b.double(), b.double()])


def test_tensors_die_at_once(client, device):
    """torch's CUDA graphs count on that, with no help from the collector."""
    compiled = torch.compile(
        lambda x: swish(add_three([x.detach()] * 3) + x, 1.0), backend="aot_eager"
    )

    def step():
        x, grad = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
        compiled(x).backward(grad)
        return [weakref.ref(t.untyped_storage()) for t in (x, grad)]

    step()
    gc.disable()
    try:
        assert [storage() for storage in step()] == [None, None]
    finally:
        gc.enable()


def test_a_second_derivative_is_refused_unless_the_backward_is_torchs(device):
    x = torch.ones(3, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad((swish(x, 1.0) + x**3).sum(), x, create_graph=True)
    with pytest.raises(cubepy.LaunchError, match="cannot be differentiated"):
        torch.autograd.grad(slope.sum(), x)

    @custom_op("tests::square", backward=lambda ctx, grad: 2 * ctx.saved_tensors[0] * grad)
    def square(x: torch.Tensor) -> torch.Tensor:
        return cubepy.client().empty(x.shape, x.dtype).copy_from(x * x)

    (slope,) = torch.autograd.grad(square(x).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("size", [0, 8])
def test_a_tensor_whose_storage_was_freed_is_refused(device, size):
    x, out = torch.ones(5, 7, device=device), torch.ones(35, device=device)
    x.untyped_storage().resize_(size)
    for launch in (lambda: swish_kernel[1, 64](out, x, 1.0, 35), lambda: swish(x, 1.0)):
        with pytest.raises(ValueError, match="storage has been freed"):
            launch()


def test_negative_strides_are_kept_from_torch(client):
    with pytest.raises(BufferError, match="negative strides"):
        torch.from_dlpack(client.arange(3)[::-1])
    assert torch.from_dlpack(client.arange(3)[::-1][:1].contiguous()).tolist() == [2]
