"""Compiles every kernel to PVC's and BMG's machine code, and reports its `dpas` instructions and register spills.

It needs no card, but a recent `ocloc` on PATH. It fails unless the XMX kernels, and they alone, use `dpas`.
"""

import os
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.table import Table

from moe_hal.native import build
from moe_hal_xpu import toolchain

CARDS = ("pvc", "bmg")


def assemblies(card: str) -> list[str]:
    """One build for each card, since the dumps of a second would overwrite those of the first."""
    recipe, target = toolchain.recipe(), "-fsycl-targets=spir64_gen"
    link_flags = (*recipe.link_flags, target, "-Xsycl-target-backend", f"-device {card}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MOE_HAL_CACHE=folder, IGC_ShaderDumpEnable="1", IGC_DumpToCustomDir=f"{folder}/dumps")
        build(replace(recipe, flags=(*recipe.flags, target), link_flags=link_flags))
        return [path.read_text() for path in Path(folder, "dumps").rglob("*.asm")]


def field(assembly: str, name: str) -> str:
    found = re.search(rf"^//\.{name} (\S+)", assembly, re.MULTILINE)
    return found[1] if found else ""


def family(mangled: str) -> str:
    """The template's name, or for a tiled kernel its engine's."""
    names = [rest[: int(length)] for length, rest in re.findall(r"(\d+)(?=([A-Z][a-z]\w*))", mangled)]
    names = [name for name in names if name not in ("Entry", "TiledGemm")]
    return names[0] if "Entry" in mangled else ""


def main() -> None:
    # A kernel that spills may be compiled again, and so have two dumps.
    found = defaultdict(list)
    for card in CARDS:
        for assembly in assemblies(card):
            if name := family(field(assembly, "kernel")):
                dpas = len(re.findall(r"\bdpas\.", assembly))
                found[name, card].append((dpas, int(field(assembly, "spill size") or 0)))

    table = Table("kernel", "card", "fewest dpas", "most bytes spilled", box=None)
    for (name, card), variants in sorted(found.items()):
        dpas, spills = zip(*variants, strict=True)
        table.add_row(name, card, str(min(dpas)), str(max(spills)))
    Console().print(table)
    on_xmx = {key for key, variants in found.items() if all(dpas for dpas, _ in variants)}
    if on_xmx != {("XmxEngine", card) for card in CARDS}:
        sys.exit(f"the XMX kernels alone should use dpas, but these do: {sorted(on_xmx)}")


if __name__ == "__main__":
    main()
