"""Bridges to other libraries. Importing moe_hal imports none of those."""
