"""Stands in for a loaded library, and has each call run by several builds of the kernels, each in a process of its own.

A process, which may be another architecture's, shares memory that is cut into slots. Each slot ends in an unreadable
guard. A call copies each tensor to the end of a slot, at the same address modulo 64, so a read 64 bytes past it kills
the process. The request names the function and where its two structures lie, and the reply is its result.
"""

import ctypes
import mmap
import os
import re
import struct
import subprocess
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from moe_hal.backend.contract import BASIC_KERNELS, FUSED_KERNELS
from moe_hal.native import DTYPE_CODES
from moe_hal.native.builder import INCLUDE_DIRECTORY

SLOTS, SLOT_BYTES, GUARD_BYTES = 24, 256 << 20, 64 << 10
ALIGNMENT = 64
SLACK = b"\xff"  # NaN in every float type.
TENSOR = struct.Struct("8q")
LAUNCH = struct.Struct("5Q")
ELEMENT_BYTES = {code: dtype.itemsize for dtype, code in DTYPE_CODES.items()}


@cache
def layout(name):
    """The size of a type in abi.h, and the offsets of the tensors in it."""
    if name == "Tensor":
        return TENSOR.size, [0]
    found = re.search(rf"^struct {name} {{\n(.*?)^}};", (INCLUDE_DIRECTORY / "moe_hal/abi.h").read_text(), re.M | re.S)
    if not found:
        return 8, []
    size, offsets = 0, []
    for kind, fields in re.findall(r"^  (\w+) ([\w, ]+?)(?: = [\w{}]+)?;", found[1], re.M):
        field_size, inner = layout(kind)
        for _ in fields.split(","):
            offsets += [size + offset for offset in inner]
            size += field_size
    return size, offsets


def span(arguments, offset):
    """The address of the tensor at `offset`, and the bytes from there to the end of its last element."""
    address, dtype, *numbers = TENSOR.unpack_from(arguments, offset)
    sizes, strides = numbers[:3], numbers[3:]
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return address, (last + 1) * ELEMENT_BYTES[dtype] if all(sizes) else 0


class Bridge:
    """Has what moe_hal_cpu.library asks of a `ctypes.CDLL`.

    The caller gets the results of the first of `hosts`. Any other that gives different bits is dropped from the list.
    """

    def __init__(self, hosts):
        self.hosts = hosts
        self._one_call = threading.Lock()
        self.moe_spin = lambda *_: 0
        for kernel in filter(hosts[0].exports, BASIC_KERNELS + FUSED_KERNELS):
            setattr(self, f"moe_{kernel}", self._function(kernel))

    def __getitem__(self, name):
        return getattr(self, name)

    def _function(self, kernel):
        size, offsets = layout(kernel.title().replace("_", "") + "Args")

        def call(arguments, launch):
            assert len(arguments) == size, f"the binding packs {kernel}'s arguments otherwise than abi.h"
            _, _, threads, scratch, scratch_bytes = LAUNCH.unpack(launch)
            # Each build needs scratch of another size, so the caller's only shows what dirt to fill it with.
            if not scratch_bytes:
                return ALIGNMENT
            spans = {offset: span(arguments, offset) for offset in offsets}
            tensors = [(offset, at, ctypes.string_at(at, size)) for offset, (at, size) in spans.items() if at]
            with self._one_call:
                status, written = self._run(kernel, arguments, tensors, threads, ctypes.string_at(scratch, ALIGNMENT))
            for address, data in written:
                ctypes.memmove(address, data, len(data))
            return status

        return call

    def _run(self, *call):
        first, *others = self.hosts
        self.hosts = [first]
        outcome = first.run(*call)
        for host in others:
            with suppress(AssertionError):  # It will fail again when it comes first.
                if host.run(*call) == outcome:
                    self.hosts.append(host)
        return outcome


class Host:
    """One build's process. `command` starts host.cpp, and ends in the library."""

    def __init__(self, name, command):
        self.name, self._command = name, command
        self._descriptor = os.memfd_create("tensors")
        os.ftruncate(self._descriptor, SLOTS * SLOT_BYTES)
        self._memory = mmap.mmap(self._descriptor, 0)
        self._process = None

    def exports(self, kernel):
        return f"moe_{kernel}\0".encode() in Path(self._command[-1]).read_bytes()

    def close(self):
        if self._process is not None:
            self._process.communicate()

    def run(self, kernel, arguments, tensors, threads, dirt):
        """The status, and the address and new bytes of each tensor that changed."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        arguments, places = bytearray(arguments), []
        for slot, (offset, address, data) in enumerate(tensors, 3):
            places.append(self._place(slot, data, address))
            struct.pack_into("Q", arguments, offset, self._base + places[-1][0])
        name, arguments = f"moe_{kernel}".encode(), self._send(0, arguments)
        status = self._ask(name, arguments, self._send(1, LAUNCH.pack(0, 0, threads, 0, 0)))
        while status > 0:
            scratch = self._send(2, dirt * (status // ALIGNMENT))
            status = self._ask(name, arguments, self._send(1, LAUNCH.pack(0, 0, threads, scratch, status)))
        written = []
        for (_, address, before), (start, end, guard) in zip(tensors, places, strict=True):
            around = self._memory[start - ALIGNMENT : start] + self._memory[end:guard]
            assert not around.strip(SLACK), f"{kernel} wrote outside a tensor"
            if (after := self._memory[start:end]) != before:
                written.append((address, after))
        return status, written

    def _start(self):
        self._process = subprocess.Popen(
            [*self._command, *map(str, (self._descriptor, SLOTS, SLOT_BYTES, GUARD_BYTES))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[self._descriptor],
        )
        self._base = self._reply()

    def _place(self, slot, data, address):
        """Where in the memory a copy starts and ends, and where the guard after it starts."""
        assert len(data) + 2 * ALIGNMENT + GUARD_BYTES <= SLOT_BYTES, "a tensor is larger than a slot"
        guard = (slot + 1) * SLOT_BYTES - GUARD_BYTES
        end = guard - -(address + len(data)) % ALIGNMENT
        start = end - len(data)
        self._memory[start - ALIGNMENT : start] = SLACK * ALIGNMENT
        self._memory[start:end] = data
        self._memory[end:guard] = SLACK * (guard - end)
        return start, end, guard

    def _send(self, slot, data):
        """The process's address of an aligned copy."""
        return self._base + self._place(slot, data, 0)[0]

    def _ask(self, *request):
        self._process.stdin.write(struct.pack("48s2Q", *request))
        return self._reply()

    def _reply(self):
        reply = self._process.stdout.read(8)
        assert reply, f"the process of {self.name} died with status {self._process.wait()}"
        return int.from_bytes(reply, "little", signed=True)
