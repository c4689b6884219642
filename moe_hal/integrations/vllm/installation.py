"""Connects the plugin's parts to vLLM's hooks, once in a process."""

from functools import cache
from typing import Any

from moe_hal.integrations.vllm import backend, internals, linears, refusals, summary
from moe_hal.integrations.vllm.experts import FloatExperts
from moe_hal.integrations.vllm.quantized import installation as quantized


def install(requested: str | None) -> None:
    backend.requested = requested
    _hook()


@cache
def _hook() -> None:
    internals.replace_float_experts(FloatExperts)
    quantized.hook()  # It chooses methods, which the next hook must see.
    internals.around_choice_of_method(_check_layer, summary.check_method)
    internals.allow_ungated_experts()
    internals.offer_cpu_linears(linears.float_kernel_for)
    internals.prepare_cpu_pipelines()
    internals.after_loading(summary.report)
    # Otherwise a graph that was compiled with moe_hal would be loaded without it, and the reverse.
    internals.key_compiled_graphs("MOE_HAL_VLLM", lambda: backend.requested or "1")


def _check_layer(layer: Any) -> None:
    """Runs before any weight is read, so that a refusal comes early."""
    engine = internals.engine_config()
    backend.serving_backend(engine.device_config.device)
    refusals.check_options(layer, engine)
    if layer.moe_config.dp_size > 1 and not internals.can_gather_tokens():
        raise refusals.UnservedError(
            "--data-parallel-size", "this vLLM cannot gather tokens between such workers. Use --tensor-parallel-size"
        )
