"""The expert layers of real models."""

from dataclasses import dataclass

from moe_hal.options import Activation


@dataclass(frozen=True)
class Layer:
    """One layer of experts.

    Attributes:
        gpt_oss: It is laid out as gpt-oss is: transposed, with biases, and with a clamped, interleaved gate.
    """

    hidden: int
    width: int
    experts: int
    top_k: int
    gpt_oss: bool = False

    def __post_init__(self) -> None:
        if min(self.hidden, self.width, self.top_k) < 1 or self.top_k > self.experts:
            raise ValueError(f"a layer's sizes must be positive, with K at most E, but are {self}")

    def __str__(self) -> str:
        return f"H {self.hidden}, I {self.width}, E {self.experts}, K {self.top_k}"

    @property
    def activation(self) -> Activation:
        return Activation("gpt_oss", clamp=7.0, interleaved=True) if self.gpt_oss else Activation("silu")

    def flops(self, tokens: int) -> int:
        """The multiplications and additions in the two GEMMs of one forward call."""
        return 2 * tokens * self.top_k * 3 * self.hidden * self.width


PRESETS = {
    "qwen3-30b-a3b": Layer(2048, 768, 128, 8),
    "granite": Layer(1024, 512, 32, 8),
    "mixtral": Layer(4096, 14336, 8, 2),
    "olmoe": Layer(2048, 1024, 64, 8),
    "deepseek-v2-lite": Layer(2048, 1408, 64, 6),
    "gpt-oss-20b": Layer(2880, 2880, 32, 4, gpt_oss=True),
    "gemma-4-26b-a4b": Layer(2816, 704, 128, 8),
    "qwen3-next-80b-a3b": Layer(2048, 512, 512, 10),
}
DEFAULT_PRESET = "qwen3-30b-a3b"


def parse_layer(text: str) -> Layer:
    """A preset's name, or sizes written as `H,I,E,K`."""
    if text in PRESETS:
        return PRESETS[text]
    sizes = text.split(",")
    if len(sizes) != 4 or not all(size.strip().isdecimal() for size in sizes):
        raise ValueError(f"the layer must be one of {', '.join(PRESETS)}, or sizes as H,I,E,K, but is {text!r}")
    hidden, width, experts, top_k = map(int, sizes)
    return Layer(hidden, width, experts, top_k)
