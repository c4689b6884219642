"""The entry point that vLLM loads in each of its processes, whether or not anybody asked for moe_hal.

It lives outside the `moe_hal` package, because importing that registers every operator, which takes time.
"""

import os

SWITCH = "MOE_HAL_VLLM"


def register() -> None:
    """Hands vLLM's experts to `moe_hal.integrations.vllm` if `MOE_HAL_VLLM` is 1 or a backend's name."""
    choice = os.environ.get(SWITCH, "")
    if choice in ("", "0"):
        return
    # vLLM only logs what importing this module raises, but what this function raises stops it.
    from moe_hal.integrations import vllm

    vllm.register(backend=None if choice == "1" else choice)
