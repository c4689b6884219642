"""Finds each layer's experts in a checkpoint.

vLLM's loaders know a few layouts for each model, and not the one that moe_hal saves, so they never see these tensors.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from moe_hal.integrations.vllm.quantized.checkpoint import Checkpoint
from moe_hal.weights.foreign import StoredMatrix
from moe_hal.weights.foreign.schemes import FETCH_AGAIN

# What each projection is, by its usual names.
ROLES = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3", "v1"), "up"),
    **dict.fromkeys(("gate_up_proj", "w13", "input_linear", "fc1"), "gate and up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear", "fc2"), "down"),
}

_BY_EXPERT = re.compile(r"(?P<owner>.*\.experts)\.(?P<expert>\d+)\.(?P<projection>\w+)\.(?:weight|(?P<bias>bias))")
_FUSED = re.compile(rf"(?P<owner>.*)\.(?P<projection>{'|'.join(ROLES)})(?:\.weight|[._](?P<bias>bias))?")

# By expert, or under None for all of them at once.
Members = dict[int | None, StoredMatrix]


@dataclass
class ExpertTensors:
    """One layer's, by the checkpoint's name for each projection."""

    owner: str
    weights: dict[str, Members] = field(default_factory=dict)
    biases: dict[str, Members] = field(default_factory=dict)

    @property
    def matrices(self) -> list[StoredMatrix]:
        return [each for members in (*self.weights.values(), *self.biases.values()) for each in members.values()]

    def projections(self, roles: Mapping[str, str], gated: bool) -> tuple[list[str], list[str]]:
        """The names of what makes up `w13`, in order, and `w2`."""
        by_role = {roles.get(name): name for name in self.weights}
        forms = [["gate", "up"], ["gate and up"]] if gated else [["up"], ["gate"], ["gate and up"]]
        for form in forms:
            if by_role.keys() == {*form, "down"} and len(by_role) == len(self.weights):
                return [by_role[role] for role in form], [by_role["down"]]
        needed = "gate, up and down" if gated else "up and down"
        raise ValueError(
            f"the experts in {self.owner} need {needed} projections, but have {', '.join(sorted(self.weights))}. "
            f"{FETCH_AGAIN}"
        )


def find_experts(checkpoint: Checkpoint) -> list[ExpertTensors]:
    found: dict[str, ExpertTensors] = {}
    for name, stored in checkpoint.matrices.items():
        match = _BY_EXPERT.fullmatch(name) or _FUSED.fullmatch(name)
        if not match or (match.re is _FUSED and not _holds_all_experts(match, stored, checkpoint)):
            continue
        layer = found.setdefault(match["owner"], ExpertTensors(match["owner"]))
        members = (layer.biases if match["bias"] else layer.weights).setdefault(match["projection"], {})
        members[int(match["expert"]) if match.re is _BY_EXPERT else None] = stored
    return list(found.values())


def match_layers(layers: Iterable[str], found: list[ExpertTensors]) -> dict[str, ExpertTensors]:
    """The tensors for each of these modules. Names differ between libraries, but the layers' numbers do not."""
    matched: dict[str, ExpertTensors] = {}
    for layer in layers:
        candidates = [(_likeness(layer, each.owner), each) for each in found if _numbers(each.owner) == _numbers(layer)]
        if not candidates:
            raise ValueError(f"the checkpoint lacks {layer}, under any name that is known for it. {FETCH_AGAIN}")
        highest = max(likeness for likeness, _ in candidates)
        best = [each for likeness, each in candidates if likeness == highest]
        if len(best) > 1:
            raise ValueError(f"moe_hal cannot tell whether {layer} is {best[0].owner} or {best[1].owner}")
        for rival in (rival for rival, taken in matched.items() if taken is best[0]):
            raise ValueError(f"moe_hal cannot tell whether {best[0].owner} is {rival} or {layer}")
        matched[layer] = best[0]
    return matched


def _holds_all_experts(match: re.Match[str], stored: StoredMatrix, checkpoint: Checkpoint) -> bool:
    """Dense layers have the same names, and one axis fewer. In our own folders they have it, for one expert."""
    if match["owner"].endswith(".experts"):
        return True
    codes = checkpoint.codes_of(stored)
    return codes is not None and codes.ndim == (2 if match["bias"] else 3) and len(codes) > 1


def _numbers(name: str) -> list[str]:
    return [step for step in name.split(".") if step.isdigit()]


def _likeness(first: str, second: str) -> float:
    steps, others = set(first.split(".")), set(second.split("."))
    return len(steps & others) / len(steps | others)
