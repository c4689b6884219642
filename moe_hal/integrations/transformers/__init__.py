"""Runs the experts of transformers' models: call `register()`, then pass `experts_implementation="moe_hal"`."""

from moe_hal.integrations.transformers.experts import register

__all__ = ["register"]
