"""Lets a benchmark question the rule that picks the XMX kernel's tiles, which is in csrc/xmx/tilings.h."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_RULE = "rule"


class XmxTilings:
    """`names` has each tile, as rows x columns, and then `"vector"`, which leaves the XMX units out."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.moe_xpu_tiling_name.restype = ctypes.c_char_p
        names = itertools.takewhile(bool, map(library.moe_xpu_tiling_name, itertools.count()))
        self.names: list[str] = [name.decode() for name in names]

    def used_by(self, call: Callable[[], object]) -> tuple[str, ...]:
        """Runs `call`, and gives the tiles that it launched."""
        self._library.moe_xpu_take_tilings_used()
        call()
        used = self._library.moe_xpu_take_tilings_used()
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
        previous = self._library.moe_xpu_force_tiling(known.index(name) - 1)
        try:
            yield
        finally:
            self._library.moe_xpu_force_tiling(previous)
