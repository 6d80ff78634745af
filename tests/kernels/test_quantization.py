"""GGUF's block formats, against the `gguf` package."""

import numpy as np
import pytest

from cubepy import cube, kernels
from tests.kernels.reference import (
    BF16,
    assert_near,
    assert_same,
    exact,
    exhaustive,
    numbers,
    usually_on,
)

gguf = pytest.importorskip("gguf")

# Each format's offsets of f16 scales, and the greatest error that `quantize` may make on normal
# numbers, as a root mean square.
FORMATS = {
    "Q8_0": ([0], 0.006),
    "Q4_0": ([0], 0.09),
    "Q4_K": ([0, 2], 0.085),
    "Q5_K": ([0, 2], 0.042),
    "Q6_K": ([208], 0.02),
}
each_format = pytest.mark.parametrize("name", FORMATS)


def unpacked(data, name):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def random_blocks(name, rows, blocks):
    """Bytes, and the weights that they stand for."""
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    data = numbers((rows, blocks, size), "u1")
    for at in FORMATS[name][0]:
        data[..., at : at + 2] = (numbers((rows, blocks, 1), "f2", at) / 256).view("u1")
    return data, unpacked(data.reshape(rows, -1), name)


def other_roundings(data, name, w, dtype):
    """For each weight, the distance between the numbers of `dtype` that it may round to.

    It is 0 unless the weight is next to a tie. With a minimum, the kernels compute a weight as
    `scale * (128 + code) - (scale * 128 + minimum)`, and round the second term to f32. They and
    `gguf` both round the difference too. A scale or a minimum is up to 63 times one of the halves.
    """
    if len(FORMATS[name][0]) == 1:
        return np.zeros_like(w)
    halves = abs(data[..., :4].view("f2").astype(float))
    offsets = (63 * halves @ [128, 1]).repeat(256, axis=1)
    low, high = ((w + 2.0**-24 * k * (offsets + 2 * abs(w))).astype(dtype) for k in (-1, 1))
    return exact(high) - exact(low)


def check_linear(client, name, inputs, dtype="f4", rows=7, blocks=3, skip=0, rounds_weights=False):
    data, w = random_blocks(name, rows, blocks)
    x, bias = numbers((inputs, w.shape[1]), dtype), numbers(rows, dtype, 1)
    on_device = client.array(np.concatenate([np.zeros(skip, "u1"), data.ravel()]))[skip:]
    found = kernels.linear(client.array(x), kernels.Quantized(on_device, name, w.shape), bias)
    ties = abs(exact(x)) @ other_roundings(data, name, w, dtype).T if rounds_weights else 0
    w = (w.astype(dtype) if rounds_weights else w).astype(float)
    size = abs(exact(x)) @ (abs(w) + abs(w).max()).T + abs(exact(bias))
    assert_near(found, exact(x) @ w.T + exact(bias), dtype, 8 * size + 2**24 * ties, roundings=1)


@usually_on("debug")
def test_a_quantised_layer(client):
    check_linear(client, "Q4_K", 3)


@usually_on("debug")
@each_format
def test_dequantize_is_exact(client, name):
    data, w = random_blocks(name, 2, 3)
    assert_same(kernels.dequantize(kernels.Quantized(client.array(data), name, w.shape)), w)


@exhaustive
@each_format
@pytest.mark.parametrize(("inputs", "dtype", "rows"), [(1, "f2", 10), (2, "f4", 3)])
def test_few_rows(client, name, inputs, dtype, rows):
    check_linear(client, name, inputs, dtype, rows, 35 if name.endswith("0") else 5)


@exhaustive
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (3, 290), (5, 1100), (300, 2), (9001, 33)])
def test_short_long_and_many_rows_of_weights(client, rows, blocks):
    check_linear(client, "Q4_0", 1, "f2", rows, blocks)


@usually_on("debug")
def test_activations_of_any_size(client):
    """The shape and type are those of `test_a_quantised_layer`, so nothing new is compiled."""
    data, w = random_blocks("Q4_K", 7, 3)
    x, bias = numbers((3, w.shape[1])), np.zeros(7, "f4")
    x[0, 300], x[1], x[2], x[2, :40] = np.inf, x[1] * 1e-31, x[2] * 1e35, 0
    packed = kernels.Quantized(client.array(data), "Q4_K", w.shape)
    with np.errstate(invalid="ignore"):
        expected, size = exact(x) @ exact(w).T, abs(exact(x)) @ abs(exact(w)).T
    assert_near(kernels.linear(client.array(x), packed, bias), expected, "f4", size)


@exhaustive
@each_format
def test_the_largest_sums_of_integers_do_not_overflow(client, name):
    data, _ = random_blocks(name, 10, 35 if name.endswith("0") else 5)
    is_code = np.ones(data.shape[2], bool)
    is_code[[at + n for at in FORMATS[name][0] for n in range(2)]] = False
    data[:5, :, is_code], data[5:, :, is_code] = 255, 0
    data[5:, :, 192:208] = 127  # Q6_K's scales
    w = unpacked(data.reshape(10, -1), name)
    packed, bias = kernels.Quantized(client.array(data), name, w.shape), np.zeros(10, "f2")
    for item in (2047 / 2**14, -2047 / 2**14):
        x = np.full((1, w.shape[1]), item, "f2")
        expected, size = exact(x) @ exact(w).T, abs(exact(x)) @ abs(exact(w)).T
        assert_near(kernels.linear(client.array(x), packed, bias), expected, "f2", size)


@exhaustive
@pytest.mark.only("cuda", "debug")
def test_activations_in_f64(client):
    check_linear(client, "Q5_K", 1, "f8")


@exhaustive
@pytest.mark.parametrize(("name", "skip"), [("Q8_0", 1), ("Q4_K", 2), ("Q5_K", 4)])
def test_bytes_at_any_address(client, name, skip):
    check_linear(client, name, 1, skip=skip)


@exhaustive
@pytest.mark.only("cpu", "cuda")
def test_many_rows(client):
    check_linear(client, "Q6_K", 70, rows=1100, blocks=4)


@pytest.mark.large
@each_format
@pytest.mark.parametrize(
    ("inputs", "rows"), [(9, 66), (20, 40), (50, 130)], ids=["planes", "wide", "warpgroups"]
)
def test_on_tensor_cores(hopper, name, inputs, rows):
    check_linear(hopper, name, inputs, BF16, rows, 3 if "K" in name else 9, rounds_weights=True)


@pytest.mark.only("cuda")
@each_format
@pytest.mark.parametrize(("inputs", "rows"), [(2, 334), (27, 17100), (33, 4700), (200, 8502)])
def test_on_real_tensor_cores(client, name, inputs, rows):
    check_linear(client, name, inputs, "f2", rows, 11, rounds_weights=True)


@pytest.mark.large
@each_format
def test_tensor_cores_get_the_weights_rounded(hopper, name):
    """Each row of `x` picks one weight of each output."""
    data, w = random_blocks(name, 48, 256 // kernels.block_formats.FORMATS[name].items)
    x, packed = np.eye(256, dtype="f2")[::17], kernels.Quantized(hopper.array(data), name, w.shape)
    errors = abs(exact(kernels.linear(hopper.array(x), packed).numpy()) - x @ w.astype("f2").T)
    assert (errors <= x @ other_roundings(data, name, w, "f2").T).all()


@cube
def leaky(x: float) -> float:
    if x < 0:
        return x / 8
    return x


@pytest.mark.large
@pytest.mark.parametrize("inputs", [5, 50])
def test_an_activation_that_branches(hopper, inputs):
    data, w = random_blocks("Q4_0", 130, 2)
    x, packed = numbers((inputs, 64), "f2"), kernels.Quantized(hopper.array(data), "Q4_0", w.shape)
    found = kernels.linear(hopper.array(x), packed, activation=leaky)
    sums = exact(x) @ exact(w.astype("f2")).T
    assert_near(found, np.maximum(sums, sums / 8), "f2", abs(exact(x)) @ abs(w).T)


@exhaustive
@each_format
def test_quantize(client, name):
    x = numbers((8, 512))
    x[1], x[2], x[3], x[4], x[5, 7] = 0, x[2] * 1e-4, x[3] * 1e3, abs(x[4]), np.nan
    w = kernels.quantize(client.array(x), name)
    assert (w.format, w.shape) == (name, x.shape)
    found = unpacked(w.data.numpy(), name)
    assert np.isnan(found[5, 7]) and not found[1].any()
    found[5, :256] = x[5, :256] = 0
    errors, sizes = (np.sqrt((t**2).mean(1)) for t in (found - x, x))
    assert (errors <= FORMATS[name][1] * sizes * [1.1, 1, 1.5, 1.1, 1.1, 1.1, 1.1, 1.1]).all()


@pytest.mark.only("cpu")
def test_empty_weights(client):
    w = kernels.quantize(client.zeros((3, 0)), "Q8_0")
    assert kernels.dequantize(w).shape == (3, 0)
    assert kernels.linear(client.zeros((2, 0)), w, client.ones(3)).tolist() == [[1] * 3] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kernels.Quantized(bytes(34), "Q8_1", (32,)), ValueError, "one of Q8_0, Q4_0"),
        (lambda: kernels.Quantized(bytes(34), "Q8_0", (2, 32)), ValueError, "68 bytes, not 34"),
        (lambda: kernels.Quantized(np.zeros(34), "Q8_0", 32), TypeError, "u8, not float64"),
        (lambda: kernels.quantize(np.zeros(32), "Q4_K"), ValueError, "a multiple of 256"),
        (lambda: kernels.dequantize(np.zeros(32)), TypeError, "must be a Quantized"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
