"""The options that operators take and kernels receive."""

from dataclasses import dataclass
from numbers import Integral, Real

SCORES = ("softmax", "sigmoid", "sqrtsoftplus")
_GATED = ("silu", "gelu", "gelu_tanh", "gpt_oss")
# Native kernels know a kind by its place here, so a new one goes at the end.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gpt_oss", "relu2", "relu", "gelu_ungated", "silu_ungated")

_GPT_OSS_ALPHA, _GPT_OSS_BETA = 1.702, 1.0
_FP32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Groups:
    """Limits routing to the best few runs of experts.

    The experts form `count` equal runs. Each is scored by the sum of its `best` highest biased scores, and only
    experts in the `keep` best runs can be chosen. DeepSeek-V3 has `best=2`, and DeepSeek-V2 `best=1`.

    With `by="logits"`, runs and experts are ranked by their logits, and there can be no bias. Megatron and
    TransformerEngine do so when their softmax comes after the choice.
    """

    count: int
    keep: int
    best: int = 2
    by: str = "scores"

    def __post_init__(self) -> None:
        for name, value in (("count", self.count), ("keep", self.keep), ("best", self.best)):
            if not isinstance(value, (int, Integral)):
                raise TypeError(f"Groups: {name} must be an int, but is {type(value).__name__}")
            if type(value) is not int:  # NumPy's, which a compiler takes for a tensor.
                object.__setattr__(self, name, int(value))
        if not 1 <= self.keep <= self.count:
            raise ValueError(f"Groups: keep must be from 1 to count ({self.count}), but is {self.keep}")
        if self.best < 1:
            raise ValueError(f"Groups: best must be at least 1, but is {self.best}")
        if self.by not in ("scores", "logits"):
            raise ValueError(f"Groups: by must be 'scores' or 'logits', but is {self.by!r}")


@dataclass(frozen=True)
class Activation:
    """What an expert computes between its two GEMMs.

    Attributes:
        kind: `"silu"`, `"gelu"` or `"gelu_tanh"` give f(gate) · up; `"gpt_oss"` gives
            (up + beta) · gate · sigmoid(alpha · gate). The others have no gate: `"relu"`, `"gelu_ungated"` and
            `"silu_ungated"` give f(x), and `"relu2"` gives max(x, 0)².
        clamp: A limit L that is applied first: gate ≤ L, and -L ≤ up ≤ L.
        interleaved: The rows of `w13` go gate, up, gate, up, rather than all gates first.
        alpha: For `"gpt_oss"` only.
        beta: For `"gpt_oss"` only.
    """

    kind: str = "silu"
    clamp: float | None = None
    interleaved: bool = False
    alpha: float = _GPT_OSS_ALPHA
    beta: float = _GPT_OSS_BETA

    def __post_init__(self) -> None:
        if self.kind not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {ACTIVATIONS}, but is {self.kind!r}")
        for name, value in (("clamp", self.clamp), ("alpha", self.alpha), ("beta", self.beta)):
            if type(value) not in (float, int) and (value is not None or name != "clamp"):
                if not isinstance(value, Real):
                    raise TypeError(f"Activation: {name} must be a number, but is {type(value).__name__}")
                object.__setattr__(self, name, float(value))
        if self.clamp is not None and not self.clamp > 0:
            raise ValueError(f"Activation: clamp must be positive, or None for no limit, but is {self.clamp}")
        if not self.gated and (self.clamp is not None or self.interleaved):
            raise ValueError(f"Activation: {self.kind!r} has no gate, so leave out clamp and interleaved")
        for name, value in (("alpha", self.alpha), ("beta", self.beta)):
            if not abs(value) <= _FP32_MAX:
                raise ValueError(f"Activation: {name} must be finite in fp32, but is {value}")
        if self.kind != "gpt_oss" and self._sets_alpha_or_beta():
            raise ValueError(f"Activation: only 'gpt_oss' has alpha and beta, so leave them out for {self.kind!r}")

    def _sets_alpha_or_beta(self) -> bool:
        return self.alpha != _GPT_OSS_ALPHA or self.beta != _GPT_OSS_BETA

    @property
    def name(self) -> str:
        """What a backend lists in `Kernels.activations` to be handed this activation."""
        return "gpt_oss_alpha_beta" if self._sets_alpha_or_beta() else self.kind

    @property
    def gated(self) -> bool:
        return self.kind in _GATED

    @property
    def projections(self) -> int:
        """How many rows of `w13` feed one hidden unit."""
        return 2 if self.gated else 1


def as_activation(activation: str | Activation) -> Activation:
    return activation if isinstance(activation, Activation) else Activation(activation)
