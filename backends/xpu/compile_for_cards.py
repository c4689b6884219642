"""Compiles the XMX kernels to PVC's and BMG's machine code, and checks what the compiler made of them.

It needs no card, but a recent `ocloc` on PATH: `make xpu-machine-code` installs one and runs this. With `--all` it
reports on the other kernels too.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from moe_hal.native.builder import INCLUDE_DIRECTORY
from moe_hal_xpu import toolchain

CARDS = ("pvc", "bmg")
AHEAD_OF_TIME = "-fsycl-targets=spir64_gen"
DECODING, PREFILL = "XMX, 16 rows", "XMX, 64 rows"
FEWEST_DPAS = {DECODING: 8, PREFILL: 32}
# The bit of the control register cr0 that keeps fp16's subnormal numbers.
KEEPS_FP16_SUBNORMALS = 0x400


class Kernel(NamedTuple):
    """`loop` is the code around the `dpas` instructions, from the barrier before the first to the one after it."""

    name: str
    text: str
    loop: str

    @classmethod
    def read(cls, text: str) -> "Kernel":
        loops = [part for part in re.split(r"\bsend\.gtwy\b|\bsync\.bar\b", text) if "dpas." in part]
        return cls(_field(text, "kernel"), text, loops[0] if loops else "")

    @property
    def family(self) -> str:
        if height := re.search(r"XmxGemm.*?Li(\d+)E", self.name):
            return f"XMX, {height[1]} rows"
        names = [rest[: int(length)] for length, rest in re.findall(r"(\d+)(?=([A-Z][a-z]\w*))", self.name)]
        return names[1] if "Entry" in names else ""

    @property
    def dpas(self) -> int:
        return len(re.findall(r"\bdpas\.", self.loop))

    @property
    def spilled(self) -> int:
        """An array that the compiler keeps in memory counts too."""
        return int(_field(self.text, "spill size") or 0) + int(_field(self.text, "private memory size") or 0)

    def faults(self) -> Iterator[str]:
        mode = re.search(r"\bor .* cr0\.0\S* +cr0\.0\S* +(0x[0-9A-F]+)", self.text)
        demands = {
            f"{FEWEST_DPAS[self.family]} dpas between barriers": self.dpas >= FEWEST_DPAS[self.family],
            "block loads in its loop": re.search(r"load_block2d\S* \S+ +r\d", self.loop),
            "block prefetches in its loop": re.search(r"load_block2d\S* \S+ +null", self.loop),
            "no local memory in its loop": not re.search(r"load\.slm", self.loop),
            "256 registers": "numGRF=256" in self.text,
            "no spills": not self.spilled,
            "fp16's subnormals kept": mode and int(mode[1], 16) & KEEPS_FP16_SUBNORMALS,
        }
        return (demand for demand, met in demands.items() if not met)


def _field(text: str, name: str) -> str:
    found = re.search(rf"^//\.{name} (\S+)", text, re.MULTILINE)
    return found[1] if found else ""


def compile_sources(pattern: str, folder: Path) -> None:
    recipe = toolchain.card_recipe()
    flags = (*recipe.flags, AHEAD_OF_TIME, f"-I{recipe.directory}", f"-I{INCLUDE_DIRECTORY}")
    subprocess.run([*recipe.compiler, *flags, "-c", *recipe.directory.glob(pattern)], cwd=folder, check=True)


def link(folder: Path, card: str) -> list[Kernel]:
    """Each card has its own link, since the dumps of a second would overwrite those of the first."""
    recipe, dumps = toolchain.card_recipe(), folder / card
    dumping = {"ShaderDumpEnable": "1", "ShaderDumpRegexFilter": "asm$", "DumpToCustomDir": str(dumps)}
    environment = os.environ | {f"IGC_{name}": value for name, value in dumping.items()}
    # ocloc takes what a driver would take after `-options`.
    flags = [f"-device {card} -options {flag}" if flag.startswith("-ze-") else flag for flag in recipe.link_flags]
    command = [*recipe.compiler, AHEAD_OF_TIME, "-shared", *folder.glob("*.o"), *flags, "-o", f"{card}.so"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    # A kernel that spills may be compiled again. Both tries have a dump, and both are judged.
    return [Kernel.read(path.read_text()) for path in dumps.rglob("*.asm")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder, in which the assembly is left")
    options, found = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor() as pool:
        folder = (options.keep or Path(temporary, "build")).absolute()
        folder.mkdir()
        compile_sources("**/*.cpp" if options.all else "xmx/*.cpp", folder)
        for card, kernels in zip(CARDS, pool.map(partial(link, folder), CARDS), strict=True):
            for kernel in filter(lambda kernel: kernel.family, kernels):
                found[kernel.family, card].append(kernel)

    table = Table("kernel", "card", "variants", "dpas between barriers", "most bytes spilled", box=None)
    for (family, card), kernels in sorted(found.items()):
        dpas = ", ".join(map(str, sorted({kernel.dpas for kernel in kernels})))
        variants, spilled = len({kernel.name for kernel in kernels}), max(kernel.spilled for kernel in kernels)
        table.add_row(family, card, str(variants), dpas, str(spilled))
    Console().print(table)

    faults = []
    for family, card in ((family, card) for family in FEWEST_DPAS for card in CARDS):
        if not found[family, card]:
            faults.append(f"{card}: no kernel of the family {family!r} was compiled")
        for kernel in found[family, card]:
            faults += [f"{card}: {kernel.name} should have {demand}" for demand in kernel.faults()]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
