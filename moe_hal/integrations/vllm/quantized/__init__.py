"""Serves quantised checkpoints. vLLM builds the model as for floats, and moe_hal's converters read the codes."""
