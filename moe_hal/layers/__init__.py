"""Torch modules built on the public operators."""
