"""`examples/generate.py`, against GPT-2 written in NumPy with no cache."""

import runpy

import numpy as np
import pytest

from cubepy import kernels
from tests.kernels.reference import numbers
from tests.tools import ROOT

example = runpy.run_path(str(ROOT / "examples" / "generate.py"))
HEADS, WIDTH = 2, 32


def random_weights():
    shapes = {"wte": (50, WIDTH), "wpe": (12, WIDTH), "ln_f": (WIDTH,)}
    for n in range(2):
        sizes = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "ln_2": (1,)}
        sizes |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        shapes |= {f"h.{n}.{name}": np.multiply(size, WIDTH) for name, size in sizes.items()}
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        weights[f"{name}.weight"] = numbers(shape, seed=seed) / 4 + (len(shape) == 1)
        weights[f"{name}.bias"] = numbers(shape[-1], seed=99 + seed) / 4
    return weights


def logits_in_numpy(weights, heads, tokens):
    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def layer(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    count = len(tokens)
    x = weights["wte.weight"][tokens].astype(float) + weights["wpe.weight"][:count]
    for n in range(sum(name.endswith("ln_1.weight") for name in weights)):
        qkv = layer(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn")
        q, k, v = qkv.reshape(count, 3, heads, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(count), q @ k.mT / np.sqrt(q.shape[2]), -np.inf)
        shares = np.exp(scores - scores.max(2, keepdims=True))
        joined = (shares / shares.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1)
        x = x + layer(joined, f"h.{n}.attn.c_proj")
        h = layer(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
        h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
        x = x + layer(h, f"h.{n}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def check(client, weights, heads, format, prompt, count, slack=0.0):
    """Each token must be the likeliest after those before it, or within `slack` of that."""
    model = example["GPT2"](client, weights, heads, format)
    tokens = [*model.generate(prompt, count)]
    for name, w in model.weights.items():
        if isinstance(w, kernels.Quantized):
            unpacked = kernels.dequantize(w).numpy()
            weights[name] = unpacked.T if name.startswith("h.") else unpacked
    logits = logits_in_numpy(weights, heads, [*prompt, *tokens[:-1]])[-count:]
    assert (logits[range(count), tokens] >= logits.max(1) - slack).all()
    assert len(set(tokens)) > 1


@pytest.mark.only("debug")
def test_greedy_tokens(client):
    check(client, random_weights(), HEADS, "f32", [7], 5)


@pytest.mark.large
@pytest.mark.parametrize(("format", "slack"), [("f32", 0), ("f16", 0.05), ("Q4_0", 1e-4)])
def test_each_format_to_the_last_position(client, format, slack):
    check(client, random_weights(), HEADS, format, [7, 0, 49, 3, 3], 8, slack)


@pytest.mark.only("cpu")
def test_a_text_that_is_too_long_is_refused(client):
    model = example["GPT2"](client, random_weights(), HEADS, "f32")
    with pytest.raises(ValueError, match="cannot add 9 tokens to 5: the model reads 12 at most"):
        next(model.generate([1] * 5, 9))
