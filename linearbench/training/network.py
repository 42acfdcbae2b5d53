import torch
from torch import nn

from linearbench.subjects.subject import Subject

CROP, FEATURES, HIDDEN, CLASSES = 24, 576, 1024, 10
_LAYER_UNDER_TEST = 7


def reference_cnn() -> nn.Sequential:
    """(batch, 1, 24, 24) -> (batch, 10) probabilities. Leave off the last module for the logits."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 5),  # (32, 20, 20)
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5),  # (64, 6, 6)
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(FEATURES, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, CLASSES),
        nn.Softmax(dim=1),
    )


def network_with(subject: Subject, seed: int, device: str, dtype: torch.dtype) -> nn.Sequential:
    """The reference CNN around the layer under test, with the weights that the seed gives `nn.Linear`."""
    torch.manual_seed(seed)
    network = reference_cnn().to(device, dtype)
    layer, linear = subject.build(FEATURES, HIDDEN, True, device, dtype), network[_LAYER_UNDER_TEST]
    assert isinstance(linear, nn.Linear)
    layer.load(linear.state_dict())
    network[_LAYER_UNDER_TEST] = layer.module
    # Pooling is several times as fast with channels last.
    network[:_LAYER_UNDER_TEST].to(memory_format=torch.channels_last)
    return network
