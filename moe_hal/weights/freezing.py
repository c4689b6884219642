"""Notices that a quantised weight would have been frozen, or thawed, had it been a parameter.

Torch and PEFT do that to the parameters that they find, and tell no module. So the search looks at who asks.
"""

import inspect

_SEARCH = ("requested_trainability", "named_modules", "_named_members", "named_parameters", "parameters")
_PEFT_FREEZERS = ("_mark_only_adapters_as_trainable", "_setup_prompt_encoder", "prepare_model_for_kbit_training")


def requested_trainability() -> bool | None:
    """Call it from `named_modules`. It gives None unless the caller is setting every parameter's `requires_grad`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name in _SEARCH:
        frame = frame.f_back
    if frame is None:
        return None
    module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    if (module, function) == ("torch.nn.modules.module", "requires_grad_"):
        return bool(frame.f_locals["requires_grad"])
    return False if module.startswith("peft.") and function in _PEFT_FREEZERS else None
