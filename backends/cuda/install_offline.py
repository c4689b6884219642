"""Installs this tree into a folder, with whatever the running Python lacks for it. It uses no network."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PIP_INSTALL = (sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation")


def install(wheels: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # A copy, since setuptools would pack whatever an earlier build left in the tree.
        tree, report = Path(scratch, "tree"), Path(scratch, "report.json")
        for name in ("moe_hal", "backends"):
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, tree)

        # With --target, pip would ignore what is installed and look for torch too. So a dry run says what is missing.
        links = [f"--find-links={wheels}"] if wheels.is_dir() else []
        if subprocess.run([*PIP_INSTALL, *links, "--dry-run", f"--report={report}", f"{tree}[conformance]"]).returncode:
            sys.exit(f"If a package is missing, fetch it where there is a network: pip download -d {wheels} NAME")
        missing = [item["download_info"]["url"] for item in json.loads(report.read_text(encoding="utf-8"))["install"]]
        subprocess.run([*PIP_INSTALL, "--no-deps", "--upgrade", f"--target={folder}", *missing], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, required=True, help="a folder with wheels of the missing packages")
    parser.add_argument("folder", type=Path, help="where to install; put it on PYTHONPATH")
    options = parser.parse_args()
    install(options.wheels, options.folder)
