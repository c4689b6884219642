"""Runs PEFT's adapters on experts through `fused_experts`. Only `hooks` imports PEFT, once the program itself has."""

import wrapt


def extend_when_imported() -> None:
    wrapt.register_post_import_hook("moe_hal.integrations.peft.hooks:install", "peft")
