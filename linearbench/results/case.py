import math
from typing import NamedTuple

MODES = ("forward", "backward", "forward_backward")
SELF = "self"  # as a reference: a float64 copy of the layer
ITEMSIZES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


class Setting(NamedTuple):
    """What the lines of one plot have in common."""

    reference: str
    device: str
    dtype: str
    threads: int
    in_features: int
    out_features: int
    input_shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads != 1)}" if self.device == "cpu" else ""
        on = f" on ({', '.join(['batch', *map(str, self.input_shape)])})" if self.input_shape else ""
        return f"{self.in_features} → {self.out_features}{on}, {self.dtype}, {self.device}{threads}"


class Case(NamedTuple):
    """One thing to measure, and one row of `results.csv`."""

    layer: str
    reference: str
    device: str
    dtype: str
    threads: int
    in_features: int
    out_features: int
    batch: int
    mode: str
    input_shape: tuple[int, ...] = ()  # after the batch, if the user gave one

    @property
    def setting(self) -> Setting:
        return Setting(*self[1:7], self.input_shape)

    @property
    def name(self) -> str:
        shape = f"{self.in_features}x{self.out_features}"
        shape += f"-on{'x'.join(map(str, self.input_shape))}" if self.input_shape else ""
        return f"{self.layer}-{self.device}-{self.dtype}-t{self.threads}-{shape}-b{self.batch}-{self.mode}"

    @property
    def needs_grad(self) -> bool:
        return self.mode != "forward"

    @property
    def rows(self) -> int:
        """Of `in_features` values each: a feature map has one at every position."""
        return self.batch * max(1, math.prod(self.input_shape) // self.in_features)

    @property
    def products(self) -> int:
        return self.rows * self.in_features * self.out_features

    @property
    def flops(self) -> int:
        """A multiply and an add for each product, in the output and in two of the gradients."""
        return 2 * self.products * (MODES.index(self.mode) + 1)
