"""Runs transformers' own code on sample values, to learn whether the installed release computes what we expect."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any


@cache
def tried_once(trial: Callable[..., Any], *arguments: Any) -> Any:
    """In a thread of its own, which has none of the caller's fake tensors, tracers, autocast or checkpoints' hooks."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trial, *arguments).result()
