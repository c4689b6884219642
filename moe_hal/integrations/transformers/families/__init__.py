"""Serves the families whose experts do not go through transformers' experts interface. There is one file for each.

Their modules, parameters and names stay as they are. A module that holds experts' matrices learns the interface's call,
`experts(hidden_states, ids, weights)`, and the block around it makes that call while the model is set to moe_hal.
"""

import wrapt


def extend_when_imported() -> None:
    for name in ("dbrx", "jetmoe", "llama4"):
        wrapt.register_post_import_hook(f"{__name__}.{name}:extend", f"transformers.models.{name}.modeling_{name}")
