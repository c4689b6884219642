"""What moe_hal cannot serve. Each refusal stops the engine's start, so that nothing falls back in silence."""

import re
from typing import Any

# The releases whose interfaces are known to agree with `internals.py`, from the first to the last.
VERSIONS = (0, 32), (0, 36)

_GATHERING = "allgather_reducescatter"


class UnservedError(RuntimeError):
    """`MOE_HAL_VLLM` asked for moe_hal, which cannot serve this layer, option, backend or version."""

    def __init__(self, subject: str, reason: str) -> None:
        super().__init__(subject, reason)

    def __str__(self) -> str:
        return "moe_hal cannot serve {}: {}. Unset MOE_HAL_VLLM to run vLLM without moe_hal.".format(*self.args)


def check_version(version: str) -> None:
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not VERSIONS[0] <= release <= VERSIONS[1]:
        first, last = (f"{major}.{minor}" for major, minor in VERSIONS)
        raise UnservedError(
            f"vLLM {version}", f"it relies on internal interfaces, and knows those of {first} to {last}"
        )


def check_plugin_list(allowed: str | None) -> None:
    """Only a program that calls `register` itself gets this far with such a list."""
    if allowed is not None and "moe_hal" not in allowed.split(","):
        raise UnservedError(
            "vLLM's workers", f"VLLM_PLUGINS={allowed} keeps them from loading it. Add moe_hal to that list"
        )


def check_options(layer: Any, engine: Any) -> None:
    """Refuses the options in `engine`, a `VllmConfig`, that need vLLM's own kernels for this layer's experts."""
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if moe.moe_backend != "auto":
        raise UnservedError(f"--moe-backend {moe.moe_backend}", "that asks for one of vLLM's own kernels")
    if parallel.enable_eplb:
        raise UnservedError("--enable-eplb", "it does not follow experts that move between workers")
    if parallel.use_all2all_kernels and parallel.all2all_backend != _GATHERING:
        raise UnservedError(
            f"--all2all-backend {parallel.all2all_backend}", f"only {_GATHERING} leaves the experts' kernel open"
        )
    if engine.lora_config is not None and _is_lora_target(layer.layer_name, engine.lora_config.target_modules):
        raise UnservedError(
            f"LoRA on {layer.layer_name}",
            "vLLM applies experts' adapters inside its own kernels. Merge the adapter into the model, or name only "
            "other layers in --lora-target-modules",
        )
    if layer.expert_map_manager.num_fused_shared_experts:
        raise UnservedError(layer.layer_name, "its shared experts are fused with the routed ones, for AITER")
    if layer.apply_router_weight_on_input and moe.experts_per_token != 1:
        raise UnservedError(layer.layer_name, "it weights each expert's input, but chooses more than one for a token")


def _is_lora_target(name: str, targets: list[str] | None) -> bool:
    return targets is None or name in targets or name.rpartition(".")[2] in targets
