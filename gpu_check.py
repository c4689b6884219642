"""Runs `moe-hal gpu-check` from this tree, with the machine's own torch. It needs no make, pip, setuptools or network.

Wheels in `.whl/` supply whatever else this Python lacks. The arguments are the command's: see `--help`.
"""

import os
import re
import shutil
import sys
import zipfile
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).resolve().parent
WHEELS, SITE = ROOT / ".whl", ROOT / "build/gpu-site"
NEEDED = ("torch", "numpy", "filelock", "pluggy", "rich", "typer", "wrapt", "pytest", "hypothesis")


def fill_site() -> None:
    """Unpacks the wheels, and writes what an install would: the version, and the backends' entry points."""
    shutil.rmtree(SITE, ignore_errors=True)
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(SITE)
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")  # Python 3.10 has no TOML reader.
    (version,) = re.findall(r'^version = "(.+)"', project, re.MULTILINE)
    (entry_points,) = re.findall(r"\[project\.entry-points\.moe_hal\]\n(.+?\n)\n", project, re.DOTALL)
    info = SITE / f"moe_hal-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: moe-hal\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[moe_hal]\n" + entry_points.replace('"', ""))


def check_metax_source_on_nvidia() -> None:
    """Built by nvcc, it runs `mma.sync` where a MetaX card would run its own instruction."""
    if shutil.which("nvidia-smi"):
        os.environ["PATH"] += os.pathsep + str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
        if shutil.which("nvcc"):
            os.environ.setdefault("MOE_HAL_METAX_ON_NVIDIA", "1")
        else:
            print("There is no nvcc, so the MetaX source is not checked on this card.", flush=True)


def main() -> None:
    fill_site()
    roots = [str(path) for path in (ROOT, *sorted(ROOT.glob("backends/*")), SITE) if path.is_dir()]
    if missing := [name for name in NEEDED if PathFinder.find_spec(name, roots + sys.path) is None]:
        sys.exit(f"This Python lacks {', '.join(missing)}. With a network: pip download -d .whl {' '.join(missing)}")
    if PathFinder.find_spec("platformdirs", roots + sys.path) is None:  # It only finds the cache.
        os.environ.setdefault("MOE_HAL_CACHE", str(ROOT / "build/gpu-cache"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
    check_metax_source_on_nvidia()
    os.execv(sys.executable, [sys.executable, "-m", "moe_hal", "gpu-check", *sys.argv[1:]])


if __name__ == "__main__":
    main()
