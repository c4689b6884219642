"""The options that operators take and kernels receive."""

from dataclasses import dataclass
from numbers import Integral

SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gpt_oss", "relu2")


@dataclass(frozen=True)
class Groups:
    """Limits routing to the best few runs of experts.

    The experts form `count` equal runs. Each is scored by the sum of its `best` highest biased scores, and only
    experts in the `keep` best runs can be chosen. DeepSeek-V3 has `best=2`, and DeepSeek-V2 `best=1`.
    """

    count: int
    keep: int
    best: int = 2

    def __post_init__(self) -> None:
        for name, value in (("count", self.count), ("keep", self.keep), ("best", self.best)):
            if not isinstance(value, (int, Integral)):
                raise TypeError(f"Groups: {name} must be an int, but is {type(value).__name__}")
        if not 1 <= self.keep <= self.count:
            raise ValueError(f"Groups: keep must be from 1 to count ({self.count}), but is {self.keep}")
        if self.best < 1:
            raise ValueError(f"Groups: best must be at least 1, but is {self.best}")


@dataclass(frozen=True)
class Activation:
    """What an expert computes between its two GEMMs.

    Attributes:
        kind: `"silu"`, `"gelu"` or `"gelu_tanh"` give f(gate) · up; `"gpt_oss"` gives
            (up + 1) · gate · sigmoid(1.702 · gate); `"relu2"` gives max(x, 0)² and has no gate.
        clamp: A limit L that is applied first: gate ≤ L, and -L ≤ up ≤ L.
        interleaved: The rows of `w13` go gate, up, gate, up, rather than all gates first.
    """

    kind: str = "silu"
    clamp: float | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        if self.kind not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {ACTIVATIONS}, but is {self.kind!r}")
        if self.clamp is not None and not self.clamp > 0:
            raise ValueError(f"Activation: clamp must be positive, or None for no limit, but is {self.clamp}")
        if not self.gated and (self.clamp is not None or self.interleaved):
            raise ValueError(f"Activation: {self.kind!r} has no gate, so leave out clamp and interleaved")

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"

    @property
    def projections(self) -> int:
        """How many rows of `w13` feed one hidden unit."""
        return 2 if self.gated else 1


def as_activation(activation: str | Activation) -> Activation:
    return activation if isinstance(activation, Activation) else Activation(activation)
