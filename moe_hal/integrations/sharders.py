"""Tells `shard_experts` about other libraries' models. It imports neither `parallel` nor those libraries by itself."""

from typing import TYPE_CHECKING, Any

import wrapt
from torch import nn

from moe_hal.replay.discovery import is_transformers_model

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from moe_hal.parallel.plans import Plan


def register_when_imported() -> None:
    wrapt.register_post_import_hook(_register, "moe_hal.parallel.sharding")


def _register(sharding: Any) -> None:
    sharding.register_sharder(is_transformers_model, _shard_transformers)


def _shard_transformers(model: nn.Module, mesh: "DeviceMesh", plan: "Plan") -> None:
    from moe_hal.integrations.transformers.expert_parallel import shard_model  # It needs transformers.

    shard_model(model, mesh, plan)
