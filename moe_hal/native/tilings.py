"""Lets a benchmark question the rule that picks a native library's GEMM kernels or their tiles."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

_RULE = "rule"


class NativeTilings:
    """For `Kernels.tilings`. The library numbers its tilings, and exports three functions whose names have `prefix`.

    `tiling_name(index)` gives null past the last. `force_tiling(index)` takes -1 for the rule, and gives the index that
    was in force. `take_tilings_used()` gives a bit for each one launched since its last call.
    """

    prefix = "moe_"

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    @cached_property
    def names(self) -> list[str]:
        name_of = self._library[f"{self.prefix}tiling_name"]
        name_of.restype = ctypes.c_char_p
        return [name.decode() for name in itertools.takewhile(bool, map(name_of, itertools.count()))]

    def used_by(self, call: Callable[[], object]) -> tuple[str, ...]:
        """Runs `call`, and gives the tilings that it launched."""
        take_used = self._library[f"{self.prefix}take_tilings_used"]
        take_used()
        call()
        used = take_used()
        return tuple(name for bit, name in enumerate(self.names) if used >> bit & 1)

    def alternatives(self, call: Callable[[], object]) -> dict[str, tuple[str, ...]]:
        """Runs `call` once. Gives its GEMMs' tilings under `"rule"`, and under each name that would change them."""
        with self.forced(_RULE):
            chosen = self.used_by(call)
        return {_RULE: chosen} | {name: (name,) for name in self.names if chosen and (name,) != chosen}

    @contextmanager
    def forced(self, name: str) -> Iterator[None]:
        """Makes every GEMM that can take the tiling of that name do so, in all threads."""
        if name not in (known := [_RULE, *self.names]):
            raise ValueError(f"no alternative tiling is named {name!r}; use one of {known}")
        force = self._library[f"{self.prefix}force_tiling"]
        previous = force(known.index(name) - 1)
        try:
            yield
        finally:
            force(previous)
