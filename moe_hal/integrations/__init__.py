"""Bridges to other libraries. Importing one imports its library; importing moe_hal does not."""
