"""Recording the experts that a whole model chose, and making it choose them again."""

from moe_hal.replay.recording import Recording, record_routes
from moe_hal.replay.replaying import replay_routes

__all__ = ["Recording", "record_routes", "replay_routes"]
