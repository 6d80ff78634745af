"""Generates text with GPT-2, from its published weights, on any client.

    pip install huggingface_hub safetensors "tokenizers>=1"
    python examples/generate.py "The meaning of life is" --format Q8_0

The token and its position stay on the device, so the launches for one token are recorded once, as a
graph, and each later token is one replay.
"""

import argparse
import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cubepy
from cubepy import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    Array,
    Client,
    F,
    Tensor,
    cube,
    i64,
    kernels,
)

MODEL = "openai-community/gpt2"
END_OF_TEXT = 50256  # the token between one text and the next
FORMATS = "f32", "f16", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K"


@cube
def gelu(x: float) -> float:
    return 0.5 * x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@cube(launch=True)
def add_positions(x: Tensor[F], table: Tensor[F], length: Array[i64]) -> None:
    """`x` is the last rows of a text of that length."""
    row, column = ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    x[row, column] += table[length[0] - len(x) + row, column]


@cube(launch=True)
def split(
    q: Tensor[F], keys: Tensor[F], values: Tensor[F], qkv: Tensor[F], length: Array[i64]
) -> None:
    """Cuts the rows of `qkv` into heads, and adds their keys and values to the cache."""
    row, head, n = ABSOLUTE_POS_Z, ABSOLUTE_POS_Y, ABSOLUTE_POS_X
    position, parts = length[0] - len(qkv) + row, qkv[row].reshape(3, q.shape[1], -1)
    q[0, head, row, n] = parts[0, head, n]
    keys[0, head, position, n] = parts[1, head, n]
    values[0, head, position, n] = parts[2, head, n]


@cube(launch=True)
def count_one(length: Array[i64]) -> None:
    length[ABSOLUTE_POS] += 1


class GPT2:
    """The weights on a device, and the keys and values of one text."""

    def __init__(self, client: Client, weights: Mapping[str, Any], heads: int, format: str) -> None:
        self.client, self.heads = client, heads
        self.dtype = np.dtype(np.float16 if format == "f16" else np.float32)
        self.weights: dict[str, Any] = {}
        for name, array in weights.items():
            if array.ndim > 2:  # a causal mask, which `attention` does not need
                continue
            # The layers' matrices are stored as (inputs, outputs).
            is_layer = array.ndim == 2 and name.startswith("h.")
            tensor = client.array(array.T if is_layer else array, self.dtype)
            is_quantised = format.startswith("Q") and (is_layer or name == "wte.weight")
            # The embeddings also give the logits, and with fewer bits the text falls apart.
            own_format = format if is_layer else "Q8_0"
            self.weights[name] = kernels.quantize(tensor, own_format) if is_quantised else tensor
        self.capacity, self.width = weights["wpe.weight"].shape
        layers = sum(name.endswith("ln_1.weight") for name in weights)
        shape = 1, heads, self.capacity, self.width // heads
        self.caches = [
            (client.empty(shape, self.dtype), client.empty(shape, self.dtype))
            for _ in range(layers)
        ]

    def _pair(self, name: str) -> tuple[Any, Any]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _embedded(self, tokens: Tensor[Any]) -> Tensor[Any]:
        table = self.weights["wte.weight"]
        if not isinstance(table, kernels.Quantized):
            return kernels.take(table, tokens, 0)
        rows = kernels.take(table.data, tokens, 0)
        return kernels.dequantize(kernels.Quantized(rows, table.format, (len(tokens), self.width)))

    def logits(self, tokens: Tensor[Any], length: Tensor[Any]) -> Tensor[Any]:
        """Of the token after `tokens`, which end a text of `length[0]`. The cache has the rest."""
        x, rows = self._embedded(tokens), len(tokens)
        add_positions.forall((self.width, rows))(x, self.weights["wpe.weight"], length)
        q = self.client.empty((1, self.heads, rows, self.width // self.heads), self.dtype)
        for n, (keys, values) in enumerate(self.caches):
            normed = kernels.layer_norm(x, *self._pair(f"h.{n}.ln_1"))
            qkv = kernels.linear(normed, *self._pair(f"h.{n}.attn.c_attn"))
            split.forall((q.shape[3], self.heads, rows))(q, keys, values, qkv, length)
            heads = kernels.attention(q, keys, values, causal="end", lengths=length)
            joined = heads.transpose(0, 2, 1, 3).reshape(rows, -1)
            x = kernels.linear(joined, *self._pair(f"h.{n}.attn.c_proj"), residual=x)
            normed = kernels.layer_norm(x, *self._pair(f"h.{n}.ln_2"))
            hidden = kernels.linear(normed, *self._pair(f"h.{n}.mlp.c_fc"), activation=gelu)
            x = kernels.linear(hidden, *self._pair(f"h.{n}.mlp.c_proj"), residual=x)
        return kernels.linear(
            kernels.layer_norm(x[-1:], *self._pair("ln_f")), self.weights["wte.weight"]
        )

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The `count` tokens after the prompt, each the likeliest."""
        if not len(prompt):
            raise ValueError("the prompt needs a token")
        if not 0 <= count <= self.capacity + 1 - len(prompt):  # the last token is never an input
            most = f"the model reads {self.capacity} at most"
            raise ValueError(f"cannot add {count} tokens to {len(prompt)}: {most}")
        length, token = self.client.array([len(prompt)], i64), self.client.empty(1, i64)
        kernels.argmax(self.logits(self.client.array(prompt, i64), length), 1, out=token)
        with self.client.graph() as next_token:
            count_one.forall(1)(length)
            kernels.argmax(self.logits(token, length), 1, out=token)
        for n in range(count):
            if n:
                next_token.replay()
            yield token.item()


def download(model: str = MODEL) -> tuple[dict[str, Any], int, Any]:
    """The weights, the number of heads and the tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    weights = load_file(hf_hub_download(model, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    return weights, config["n_head"], tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with GPT-2.")
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add")
    parser.add_argument("--format", choices=FORMATS, default="f32", help="of the weights")
    parser.add_argument("--device", help="a client's name, such as cpu or cuda")
    options = parser.parse_args()
    try:
        client = cubepy.client(options.device)
    except cubepy.DeviceError as error:
        parser.error(str(error))
    weights, heads, tokenizer = download()
    model = GPT2(client, weights, heads, options.format)
    text = options.prompt.encode(errors="replace").decode()  # a command line may hold any bytes
    prompt, tokens, times = tokenizer.encode(text).ids or [END_OF_TEXT], [], []
    try:
        for token in model.generate(prompt, options.tokens):
            if token == END_OF_TEXT:
                break
            tokens.append(token)
            times.append(time.perf_counter())
    except ValueError as error:
        parser.error(str(error))
    print(tokenizer.decode([*prompt, *tokens]))
    if len(times) > 1:
        rate = (len(times) - 1) / (times[-1] - times[0])
        print(f"\n{rate:.0f} tokens a second, in {options.format} on {model.client.name}")


if __name__ == "__main__":
    main()
