"""Puts our code in the place of a block's own, provided that the two agree in the installed release."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moe_hal.integrations.transformers.experts import experts_forward, experts_modules
from moe_hal.integrations.transformers.families.adoption import IMPLEMENTATION, adopt, divert
from moe_hal.integrations.transformers.trials import tried_once
from moe_hal.tracing import constant_when_compiled

# The sizes of a sample block, which all differ so that no two can be mistaken for each other.
HIDDEN, WIDTH, EXPERTS, TOP_K = 8, 12, 5, 2
# Builds a small block, and gives it with its config and a function from [B, S, H] to its results.
Sample = Callable[[], tuple[nn.Module, Any, Callable[[Tensor], tuple[Tensor, ...]]]]

_TRIAL = threading.local()


def replace_method(
    kind: type, name: str, ours: Callable[..., Any], is_served: Callable[[Any], bool], sample: Sample
) -> None:
    def checked(block: Any, *arguments: Any, **options: Any) -> Any:
        if not agrees():
            raise ValueError(
                f"{kind.__name__} computes something else in this release of transformers than moe_hal would for it; "
                "upgrade moe-hal, or leave the experts in floats and on 'eager'"
            )
        return ours(block, *arguments, **options)

    @constant_when_compiled
    def agrees() -> bool:
        return hasattr(_TRIAL, "running") or tried_once(_agrees, sample)

    divert(kind, name, checked, lambda block, *_, **__: is_served(block))


@torch.no_grad()
def _agrees(sample: Sample) -> bool:
    _TRIAL.running = True
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    try:
        with torch.device("meta"):  # Initialising would draw from the program's random numbers.
            block, config, run = sample()
        block.load_state_dict({key: draw(each.shape) / 2 for key, each in block.state_dict().items()}, assign=True)
        x = draw(2, 3, HIDDEN)
        expected = run(x.clone())
        config._experts_implementation = IMPLEMENTATION
        adopt(block, config)
        for experts in experts_modules(block):  # The registered backend may not take CPU tensors.
            experts.forward = partial(experts_forward, experts, device="reference")
        for found, value in zip(run(x), expected, strict=True):
            # Loose enough for matmuls in bf16, which a program may have asked torch for.
            if found.shape != value.shape or not (found - value).norm() <= 0.02 * value.norm():
                return False
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return True
