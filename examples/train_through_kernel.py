"""Trains a small PyTorch model through a kernel that has no backward written. It needs torch.

The kernel is a gated recurrence: each unit runs one channel of one sequence through time.
"""

import math
from typing import Any

import torch

from cubepy import ABSOLUTE_POS_X, ABSOLUTE_POS_Y, F, Tensor, cube


@cube(launch=True)
def recur(inputs: Tensor[F], gates: Tensor[F], states: Tensor[F]) -> None:
    item, channel, state = ABSOLUTE_POS_Y, ABSOLUTE_POS_X, 0.0
    for t in range(inputs.shape[1]):
        keep = 1 / (1 + math.exp(-gates[item, t, channel]))
        state = keep * state + (1 - keep) * math.tanh(inputs[item, t, channel] + state)
        states[item, t, channel] = state


class Model(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.inputs, self.gates = torch.nn.Linear(2, width), torch.nn.Linear(2, width)
        self.readout = torch.nn.Linear(width, 1)

    def forward(self, x: Any) -> Any:
        inputs = self.inputs(x)
        states = torch.empty_like(inputs)
        # Autograd records this launch, as it does torch's own operators.
        recur.forall((inputs.shape[2], len(x)))(inputs, self.gates(x), states)
        return self.readout(states[:, -1])[:, 0]


def batch(size: int, device: str, length: int = 12) -> tuple[Any, Any]:
    """Sequences of numbers, of which one is marked. The task is to remember that one."""
    values, marked = torch.rand(size, length) * 2 - 1, torch.randint(length, (size,))
    marks = torch.nn.functional.one_hot(marked, length).float()
    return torch.stack([values, marks], 2).to(device), (values * marks).sum(1).to(device)


def main(steps: int = 300) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().to(device)
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(steps):
        x, wanted = batch(64, device)
        loss = torch.nn.functional.mse_loss(model(x), wanted)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps")
    assert losses[-1] < losses[0] / 10


if __name__ == "__main__":
    main()
