"""A line on what each layer in a report computes."""

from linearbench.results.record import Record

FORMULATIONS = {
    "linear": "torch's nn.Linear: one matrix product, x Wᵀ + b",
    "broadcast": "multiplies each input by each of its weights into one large tensor, and then sums",
    "conv_full": "a convolution: each row is a small image, and the kernel covers all of it",
    "conv_1x1": "a convolution: each row is a one-pixel image with a channel for each input",
    "conv_1x1_nhwc": "a convolution: the rows are the pixels of one image, stored with the channels last",
    "fused": "the broadcast's multiply and sum in one compiled kernel, which never stores the large tensor",
}
# The names in the `kernels` preset are a way, and then an op.
_WAYS = {
    "compiled_": "torch.compile",
    "cdist_": "torch.cdist",
    "packed_": "oneDNN, with the weight reordered beforehand",
    "tropical_": "tropical-gemm",
    "": "our kernel",
}
_OPS = {
    "product": "the sum of x·w",
    "l1": "the sum of |x - w|",
    "sqdist": "the sum of (x - w)²",
    "max_plus": "the maximum of x + w",
    "user_op": "the sum of relu(x - 0.3 w)²",
    "logsumexp": "the log of the sum of exp(x + w)",
    "tanh": "the sum of tanh(x·w)",
    "log": "the sum of log(1 + |x - w|)",
    "sin": "the sum of sin(x·w)",
    "gelu": "the sum of gelu(x - w)",
    "power": "the sum of |x - w| to the power 1.5",
}
_MODULES = {
    "tutorial": "the tutorial's broadcast layer",
    "l1": "an L1 layer",
    "max_plus": "a max-plus layer",
    "logsumexp": "a log-sum-exp layer",
    "rbf": "an RBF layer with widths",
    "kan": "a Fourier KAN layer",
    "attention": "additive attention",
    "adder": "AdderNet's convolution",
}


def lines(record: Record) -> dict[str, str]:
    """For the layers that have a case, in the order of their colours."""
    known = record.descriptions | FORMULATIONS
    if record.options.get("preset") == "kernels":
        known |= {way + op: f"{what}, by {how}" for way, how in _WAYS.items() for op, what in _OPS.items()}
        for name, what in _MODULES.items():
            known[f"{name}_module"], known[f"compiled_{name}_module"] = (
                f"{what}, by fuse",
                f"{what}, by torch.compile",
            )
    against = {row.case.layer: row for row in record.rows}
    return {
        layer: known.get(layer)
        or (
            "a layer with a formula of its own"
            if against[layer].checked_against
            else "a layer given to this run"
        )
        for layer in record.layers
        if layer in against
    }
