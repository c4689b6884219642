"""The ways in which ranks can share a layer's work."""

from dataclasses import dataclass

from moe_hal.ops.checks import check_choice, check_count

SPLITS = ("experts", "width")


@dataclass(frozen=True)
class AllToAll:
    """For training. Each rank has its own tokens, which travel to the ranks that hold their experts.

    Attributes:
        static_tokens: Fixes the size of every exchange, so that the host reads none. With `MoE(capacity_factor=...)`
            it is the most tokens that a rank passes in a call. Otherwise it is for benchmarks: it needs
            `MoE(balanced=True)` and exactly that many tokens, and allows no mask and no replay.
    """

    static_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.static_tokens is not None:
            check_count("static_tokens", self.static_tokens)


@dataclass(frozen=True)
class AllReduce:
    """For serving. Every rank has all the tokens and computes its part of their results. Shapes are static.

    Attributes:
        split: `"experts"` gives a rank whole experts. `"width"` gives it a slice of every expert, so that all ranks
            do the same work whatever the routing.
    """

    split: str = "experts"

    def __post_init__(self) -> None:
        check_choice("split", self.split, SPLITS)


Plan = AllToAll | AllReduce
