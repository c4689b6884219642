"""A plugin that behaves as a card might: the reference's kernels, with faults planted by token count and by tiling."""

import dataclasses
import os
import sys
import time
import warnings
from contextlib import contextmanager

from moe_hal.backend import BackendSpec, hookimpl, reference

STICKY_TOKENS, HANGING_TOKENS = 3, (5, 6)
TILINGS = ("rule", "crashing", "wrong", "sound")

poisoned, tiling = False, "rule"


def alternatives(call):
    call()
    return {name: (name,) for name in TILINGS}


@contextmanager
def forced(name):
    global tiling
    tiling = name
    try:
        yield
    finally:
        tiling = "rule"


def on_card(kernel):
    def call(*arguments):
        if poisoned:
            raise RuntimeError("an illegal memory access was encountered")
        return kernel(*arguments)

    return call


def combine_rows(rows, slots, weights, out):
    global poisoned
    poisoned = len(out) == STICKY_TOKENS
    if len(out) in HANGING_TOKENS:
        time.sleep(3600)
    if tiling == "crashing" and len(out) == 1:
        os.abort()
    on_card(reference.KERNELS.combine_rows)(rows, slots, weights, out)
    if tiling == "wrong":
        out *= 2


def load():
    if "without_matrix_units" in __name__:
        warnings.warn("the matrix units failed their check", RuntimeWarning, stacklevel=1)
    own = {name: on_card(getattr(reference.KERNELS, name)) for name in reference.KERNELS.own}
    own["combine_rows"] = on_card(combine_rows)
    return dataclasses.replace(reference.KERNELS, **own, tilings=sys.modules[__name__], detail="planted faults")


@hookimpl
def moe_hal_backend():
    emulator = BackendSpec(name=__name__.removeprefix("plugin_"), contract_version=1, device_type="cpu", load=load)
    return dataclasses.replace(emulator, device_type="cuda", probe=lambda: "no card", emulator=emulator)
