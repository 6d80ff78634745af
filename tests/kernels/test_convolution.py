"""`conv2d`, against its definition in f64."""

import numpy as np
import pytest

from cubepy import kernels
from tests.kernels.reference import BF16, assert_near, exact, exhaustive, numbers, usually_on


def convolved(x, w, stride=1, padding=0, dilation=1, groups=1):
    (sy, sx), (dy, dx) = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2)
    reach = (w.shape[2] - 1) * dy, (w.shape[3] - 1) * dx
    totals = reach if padding == "same" else 2 * np.broadcast_to(padding, 2)
    x = np.pad(x, [(0, 0), (0, 0), *((n // 2, n - n // 2) for n in totals)])
    windows = np.lib.stride_tricks.sliding_window_view(x, np.add(reach, 1), (2, 3))
    pairs = zip(
        np.split(windows[:, :, ::sy, ::sx, ::dy, ::dx], groups, 1), np.split(w, groups), strict=True
    )
    return np.concatenate([np.einsum("ncyxrs,ocrs->noyx", *pair) for pair in pairs], 1)


def check(client, shape, w_shape, dtype="f4", channels_last=False, has_bias=True, **options):
    x, w, bias = numbers(shape, dtype), numbers(w_shape, dtype, 1), numbers(w_shape[0], dtype, 2)
    if x.size:
        x[-1, -1, -1, 0] = np.nan  # it must reach only the results whose windows hold it
    tensors = [
        client.array(t.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
        if channels_last
        else client.array(t)
        for t in (x, w)
    ]
    found = kernels.conv2d(*tensors, bias if has_bias else None, **options)
    x, w, bias = exact(x), exact(w), exact(bias)[:, None, None] * has_bias
    assert_near(
        found,
        convolved(x, w, **options) + bias,
        dtype,
        convolved(abs(x), abs(w), **options) + abs(bias),
    )
    assert not found.size or (found.strides[1] == 1) == channels_last


@usually_on("debug")
def test_conv2d(client):
    check(client, (2, 17, 7, 6), (9, 17, 3, 2), stride=(2, 1), padding=1)


@exhaustive
@pytest.mark.parametrize(
    ("shape", "w_shape", "options"),
    [
        ((2, 3, 11, 12), (8, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 32, 6, 7), (16, 16, 3, 3), {"groups": 2, "padding": 1, "channels_last": True}),
        ((2, 16, 9, 8), (8, 16, 2, 3), {"stride": 3, "dilation": (4, 2), "padding": (7, 0)}),
        ((1, 5, 6, 7), (8, 5, 2, 4), {"padding": "same", "dilation": (1, 3), "dtype": "f8"}),
        ((2, 16, 5, 5), (8, 16, 1, 1), {"stride": 2, "dtype": "f2"}),
        ((2, 9, 3, 4), (8, 9, 1, 1), {"channels_last": True}),
        ((2, 9, 3, 4), (8, 9, 1, 1), {"has_bias": False}),
        ((2, 3, 5, 6), (6, 1, 3, 3), {"groups": 3, "padding": 1}),
        ((2, 4, 5, 6), (6, 2, 3, 3), {"groups": 2, "stride": 2, "channels_last": True}),
        ((0, 3, 5, 5), (8, 3, 3, 3), {}),
        ((1, 0, 5, 5), (8, 0, 3, 3), {}),
    ],
    ids=str,
)
def test_geometries(client, shape, w_shape, options):
    check(client, shape, w_shape, **options)


GATHERED = [
    ((2, 3, 11, 12), (8, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((2, 32, 7, 7), (40, 32, 3, 3), {"padding": 1}),
    ((3, 160, 9, 8), (18, 80, 2, 3), {"groups": 2, "stride": 3, "dilation": 2, "padding": (7, 0)}),
    ((1, 5, 6, 70), (9, 5, 2, 4), {"padding": "same", "dilation": (2, 1), "has_bias": False}),
    ((5, 8, 9, 9), (300, 8, 1, 1), {"stride": 2}),
    ((2, 20, 7, 7), (8, 20, 3, 3), {"padding": 1}),  # its rows are not aligned, so it is packed
]


@pytest.mark.parametrize(
    ("shape", "w_shape", "options"),
    [GATHERED[0], *(pytest.param(*case, marks=pytest.mark.large) for case in GATHERED[1:])],
    ids=str,
)
def test_on_warpgroups(hopper, shape, w_shape, options):
    check(hopper, shape, w_shape, BF16, channels_last=True, **options)


@pytest.mark.only("cuda")
@pytest.mark.parametrize(("shape", "w_shape", "options"), GATHERED, ids=str)
def test_16_bits_with_channels_last(client, shape, w_shape, options):
    check(client, shape, w_shape, "f2", channels_last=True, **options)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_real_models_sizes(client, channels_last):
    check(client, (3, 128, 28, 28), (128, 128, 3, 3), BF16, channels_last, stride=2, padding=1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": 2}, ValueError, r"\(images, 2 \* c, height, width\)"),
        ({"stride": 0}, ValueError, "stride must be 1 or more"),
        ({"stride": (1, 1, 1)}, ValueError, "an int or a pair"),
        ({"padding": 0.5}, TypeError, "padding must be an int"),
        ({"padding": "same", "stride": 2}, ValueError, "with a stride of 1"),
        ({"dilation": 2}, ValueError, "does not fit"),
        ({"bias": [1.0]}, ValueError, r"bias must have the shape \(2,\)"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        kernels.conv2d(np.ones((1, 2, 4, 4)), np.ones((2, 2, 3, 3)), **options)
