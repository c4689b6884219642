"""The measurements behind `moe-hal bench`: a layer's speed, a whole model's speed, and a call's peak memory."""
