"""Tells which kernels a C++ GPU backend launches."""

import ctypes
from contextlib import contextmanager

Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


@contextmanager
def launching(library, kernels, expected):
    """Asserts that just the `expected` labels of `kernels` are launched. Its values are parts of C++ type names."""
    names = []
    observer = Observer(lambda name: names.append(name.decode()))
    library.moe_observe_launches(observer)
    try:
        yield
    finally:
        library.moe_observe_launches(None)
    assert {label for label, part in kernels.items() if any(part in name for name in names)} == set(expected), names
