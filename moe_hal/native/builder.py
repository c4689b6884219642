"""Compiles a shared library on first use, into a cache that processes and machines can share.

A library lies at `<cache>/<name>-<recipe>/<compiler>-<checksum>.so`. The recipe's hash covers the sources, the flags
and the platform, so a machine never meets code that was built for another. The compiler is a level apart, so that an
image which has lost its compiler still finds what was built for it.
"""

import atexit
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from moe_hal.errors import BackendUnavailableError

INCLUDE_DIRECTORY = Path(__file__).parent / "include"

_SHARED_HEADER = re.compile(rb"moe_hal/[\w/]+\.h")
_ERROR_LINES = 30


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to build one library.

    Attributes:
        name: Names the cache folder and the messages.
        directory: Holds the sources and their headers. Any change in it means a new build, as does one in a header of
            moe_hal's that they name.
        compiler: The command, such as `("c++",)`. It must take `-c`, `-o`, `-I`, `-shared` and `--version`.
        flags: For compiling. They must name the target in full: never `-march=native`.
        link_flags: For linking.
        sources: The files to compile, absolute or relative to `directory`. Left out, they are its `.cpp` files.
        precompiled: A slow header that every source may begin with. It is parsed once, as GCC and Clang can.
        remedy: What to do if the compiler is missing or fails.
    """

    name: str
    directory: Path
    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    precompiled: str = ""
    remedy: str


def cache_directory() -> Path:
    if chosen := os.environ.get("MOE_HAL_CACHE"):
        return Path(chosen).absolute()
    import platformdirs  # Only here, so that gpu_check.py can run on a machine that lacks it.

    return Path(platformdirs.user_cache_dir("moe_hal")).absolute()


def build(recipe: Recipe) -> Path:
    """The path of the library, built first if the cache lacks it.

    Raises:
        BackendUnavailableError: It is not in the cache, and the compiler is missing or fails.
    """
    folder = cache_directory() / f"{recipe.name}-{_recipe_hash(recipe)}"
    if shutil.which(recipe.compiler[0]) is None:
        if library := _find(folder, "*"):
            return library
        raise BackendUnavailableError(f"the compiler {recipe.compiler[0]!r} was not found; {recipe.remedy}")

    compiler = _hash([_run(recipe, "--version").encode()])
    if library := _find(folder, compiler):
        return library
    if not _make_writable(folder):
        _say(f"cannot write to {folder.parent}, so this build will not be kept; set MOE_HAL_CACHE to another folder")
        folder = Path(tempfile.mkdtemp(prefix="moe_hal-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with FileLock(folder / "lock"):
        return _find(folder, compiler) or _compile(recipe, folder, compiler)


def _recipe_hash(recipe: Recipe) -> str:
    target = (sys.platform, platform.machine(), *platform.libc_ver())
    names = tuple(Path(source).name for source in recipe.sources)  # The cache serves an installation in any folder.
    parts = [repr((target, recipe.compiler[1:], recipe.flags, recipe.link_flags, names)).encode()]
    for path in sorted(recipe.directory.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            parts += [path.relative_to(recipe.directory).as_posix().encode(), path.read_bytes()]
    parts += [path.read_bytes() for path in _sources(recipe) if path.is_file()]  # Some may lie elsewhere.
    return _hash(parts + _shared_headers([*parts, recipe.precompiled.encode()]))


def _shared_headers(texts: list[bytes]) -> list[bytes]:
    """Those of moe_hal's headers that the texts name, and that these name in turn. It needs no compiler."""
    found: dict[bytes, bytes] = {}
    while names := {name for text in texts for name in _SHARED_HEADER.findall(text)} - found.keys():
        for name in names:
            path = INCLUDE_DIRECTORY / name.decode()
            found[name] = path.read_bytes() if path.is_file() else b""
        texts = [found[name] for name in names]
    return [found[name] for name in sorted(found)]


def _sources(recipe: Recipe) -> list[Path]:
    return [recipe.directory / name for name in recipe.sources] or sorted(recipe.directory.rglob("*.cpp"))


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _find(folder: Path, compiler: str) -> Path | None:
    """A library whose bytes match the checksum in its name. Loading a truncated one would kill the process."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return None
    for path in sorted(folder.glob(f"{compiler}-*.so")):
        if os.access(path, os.R_OK) and path.stem.endswith(_hash([path.read_bytes()])):
            return path
    return None


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").touch()
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def _compile(recipe: Recipe, folder: Path, compiler: str) -> Path:
    _say(f"compiling the {recipe.name} kernels with {recipe.compiler[0]}, once, into {folder}")
    started = time.monotonic()
    sources = _sources(recipe)
    flags = (*recipe.flags, f"-I{recipe.directory}", f"-I{INCLUDE_DIRECTORY}")
    for abandoned in folder.glob("building-*"):  # We hold the lock, so these were left by killed builds.
        shutil.rmtree(abandoned, ignore_errors=True)
    # Inside the cache, so that the rename is atomic.
    with tempfile.TemporaryDirectory(dir=folder, prefix="building-") as work:
        if recipe.precompiled:
            header = Path(work) / "precompiled.h"
            header.write_text(f'#include "{recipe.precompiled}"\n')
            _run(recipe, *flags, "-x", "c++-header", str(header), "-o", f"{header}.gch")
            flags = ("-include", str(header), *flags)

        def compile_one(number: int) -> str:
            output = f"{work}/{number}.o"
            _run(recipe, *flags, "-c", str(sources[number]), "-o", output)
            return output

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, range(len(sources))))
        built = Path(work) / "library.so"
        _run(recipe, "-shared", *objects, "-o", str(built), *recipe.link_flags)
        library = built.replace(folder / f"{compiler}-{_hash([built.read_bytes()])}.so")
    _say(f"compiled in {time.monotonic() - started:.0f} s")
    return library


def _run(recipe: Recipe, *arguments: str) -> str:
    command = (*recipe.compiler, *arguments)
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        output = "\n".join((done.stderr + done.stdout).splitlines()[:_ERROR_LINES])
        raise BackendUnavailableError(
            f"{recipe.compiler[0]} failed on the {recipe.name} kernels; {recipe.remedy}\n{output}".strip()
        )
    return done.stdout


def _say(message: str) -> None:
    print(f"moe_hal: {message}", file=sys.stderr, flush=True)
