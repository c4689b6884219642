"""Runs the experts of vLLM's models on moe_hal. vLLM calls `register` through the entry point in `moe_hal_vllm`."""

import os

from moe_hal.integrations.vllm.refusals import UnservedError, check_plugin_list, check_version

__all__ = ["UnservedError", "register"]


def register(backend: str | None = None) -> None:
    """Makes each engine that this process starts from now on use moe_hal, or fail and say why it cannot.

    Args:
        backend: A backend's name. Left out, it is the one for vLLM's device.
    """
    import vllm

    check_version(vllm.__version__)
    check_plugin_list(os.environ.get("VLLM_PLUGINS"))
    try:
        from moe_hal.integrations.vllm import installation
    except ImportError as error:
        raise UnservedError(f"vLLM {vllm.__version__}", f"it lacks a part that moe_hal needs: {error}") from error
    installation.install(backend)
    # Workers are new processes, which learn of it through the entry point.
    os.environ["MOE_HAL_VLLM"] = backend or "1"
