"""The worked example from the notebook on fully connected layers as convolutions."""

import torch

from linearbench.layers import FORMULATIONS
from linearbench.results.verdicts import Reproduction

# As the notebook prints them, for seed 123, a 4 -> 2 layer and the input [1, 2, 3, 4].
OUTPUT = "[-0.4775, -2.1469]"
FIRST_WEIGHT_ROW = "[-0.2039, 0.0166, -0.2483, 0.1886]"


def reproduce(key: str) -> Reproduction:
    """A formulation's output and first weight row, to the notebook's four decimals."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(123)
        layer = FORMULATIONS[key](4, 2, device="cpu", dtype=torch.float32)
        output = layer(torch.tensor([[1.0, 2.0, 3.0, 4.0]]).to(layer.weight))
    found = _printed(output[0]), _printed(layer.weight[0])
    return Reproduction(key, *found, found == (OUTPUT, FIRST_WEIGHT_ROW))


def _printed(vector: torch.Tensor) -> str:
    return f"[{', '.join(f'{value:.4f}' for value in vector.tolist())}]"
