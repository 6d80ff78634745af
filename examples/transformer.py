"""The forward pass of a small transformer: calls of the library, and one kernel of its own."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

import cubepy
from cubepy import ABSOLUTE_POS, Array, Comptime, F, Tensor, cube, kernels

VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS = 100, 64, 2, 128, 2


class Layer(NamedTuple):
    norms: Any  # a weight and a bias before attention, and the same before the network
    to_qkv: Any
    from_heads: Any
    gate: Any
    up: Any
    down: Any


@cube
def swiglu(gate: float, value: float) -> float:
    return gate / (1 + math.exp(-gate)) * value


@cube(launch=True)
def update(x: Array[F], y: Array[F], function: Comptime[Any]) -> None:
    x[ABSOLUTE_POS] = function(x[ABSOLUTE_POS], y[ABSOLUTE_POS])


def forward(x: Tensor[Any], layers: list[Layer], to_words: Tensor[Any]) -> Tensor[Any]:
    """For each embedded word, the probabilities of the next. It changes `x`."""
    length = len(x)
    for layer in layers:
        normed = kernels.layer_norm(x, layer.norms[0], layer.norms[1])
        qkv = kernels.matmul(normed, layer.to_qkv).reshape(1, length, 3, HEADS, -1)
        qkv = kernels.transpose(qkv, (2, 0, 3, 1, 4))
        heads = kernels.attention(qkv[0], qkv[1], qkv[2], causal=True)
        joined = kernels.transpose(heads, (0, 2, 1, 3)).reshape(length, WIDTH)
        update.forall(x.size)(x, kernels.matmul(joined, layer.from_heads), operator.add)

        normed = kernels.layer_norm(x, layer.norms[2], layer.norms[3])
        hidden = kernels.matmul(normed, layer.gate)
        update.forall(hidden.size)(hidden, kernels.matmul(normed, layer.up), swiglu)
        update.forall(x.size)(x, kernels.matmul(hidden, layer.down), operator.add)
    return kernels.softmax(kernels.matmul(kernels.rms_norm(x), to_words))


def forward_in_numpy(x: Any, layers: list[Layer], to_words: Any) -> Any:
    def norm(x: Any, weight: Any, bias: Any) -> Any:
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * weight + bias

    def softmax(x: Any) -> Any:
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    length = len(x)
    for layer in layers:
        qkv = norm(x, *layer.norms[:2]) @ layer.to_qkv
        q, k, v = qkv.reshape(length, 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(length), q @ k.mT / math.sqrt(WIDTH // HEADS), -np.inf)
        x = x + (softmax(scores) @ v).swapaxes(0, 1).reshape(length, WIDTH) @ layer.from_heads
        gate, value = norm(x, *layer.norms[2:]) @ np.stack([layer.gate, layer.up])
        x = x + gate / (1 + np.exp(-gate)) * value @ layer.down
    return softmax(x / np.sqrt((x * x).mean(1)[:, None] + 1e-6) @ to_words)


def main(client: cubepy.Client, length: int = 200) -> None:
    random = np.random.default_rng(0)

    def weights(rows: int, columns: int) -> Any:
        return random.standard_normal((rows, columns), np.float32) / math.sqrt(rows)

    shapes = [(4, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH)]
    shapes += [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    layers = [Layer(*(weights(*shape) for shape in shapes)) for _ in range(LAYERS)]
    to_words = weights(WIDTH, VOCABULARY)
    x = kernels.random_normal((length, WIDTH), seed=1, client=client)
    expected = forward_in_numpy(x.numpy().astype(np.float64), layers, to_words)

    on_device = [Layer(*map(client.array, layer)) for layer in layers]
    probabilities = forward(x, on_device, client.array(to_words))
    np.testing.assert_allclose(probabilities.numpy(), expected, rtol=1e-4)
    words = kernels.argmax(probabilities, axis=1).numpy()
    np.testing.assert_array_equal(words, expected.argmax(1))
    print(f"after {length} words, the likeliest next one is number {words[-1]}")


if __name__ == "__main__":
    main(cubepy.client())
