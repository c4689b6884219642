"""Replaces the checkpoint in a folder, by renames after each of which the folder holds one whole checkpoint.

transformers reads `model.safetensors` if there is one, and otherwise the shards that the index names. So new shards can
be moved in beside the old ones, and a single rename or removal then switches from the old weights to the new.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers.utils import CONFIG_NAME

_STAGING = "saving-"


def staging_folder(folder: Path) -> TemporaryDirectory[str]:
    """It lies inside `folder`, which may be a file system of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix=f".{_STAGING}", dir=folder)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Gives a folder to write a checkpoint in, whose files then move to `folder`, which must be new or empty.

    The config moves last, so nothing loads from `folder` until it is whole. A failure leaves it as it was.
    """
    _check_empty(folder)
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    moved: list[tuple[Path, Path]] = []
    try:
        with staging_folder(folder) as staged:
            yield Path(staged)
            for file in Path(staged).rglob("*"):
                _flush(file)
            _check_empty(folder)
            try:
                for file in sorted(Path(staged).iterdir(), key=lambda file: file.name == CONFIG_NAME):
                    moved.append((file, file.rename(folder / file.name)))
            except BaseException:
                for file, place in reversed(moved):
                    place.rename(file)
                raise
    except BaseException:
        with suppress(OSError):  # Something else has put a file there.
            for each in made:
                each.rmdir()
        raise


def _check_empty(folder: Path) -> None:
    """A staging folder does not count, since a write that was killed leaves one."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; name a new or empty folder")
    if folder.exists() and any(not file.name.startswith(f".{_STAGING}") for file in folder.iterdir()):
        raise ValueError(f"{folder} is not empty, and nothing is ever written over; name a new or empty folder")


def move_checkpoint(staged: Path, folder: Path, variant: str | None, *, config_first: bool) -> None:
    """Moves every file of a `staging_folder` into `folder`, and removes the old weights.

    Args:
        config_first: Whether the new config also reads the old weights, rather than the old config the new ones.
    """
    whole, index = _entry_points(variant)
    for file in staged.iterdir():
        _flush(file)
    shards = _shards_in(staged / index)
    old_shards = (_shards_in(folder / index) | _shards_named_for(folder, variant)) - {whole}
    # Each one that would overwrite an old shard waits under another name.
    waiting = {name: f"{staged.name.lstrip('.')}-{name}" if name in old_shards else name for name in shards}
    if shards:
        _write_index(staged / index, waiting, staged / "waiting.json")
    if (folder / CONFIG_NAME).exists():
        shutil.copyfile(folder / CONFIG_NAME, staged / "old-config.json")

    try:
        for name, place in waiting.items():
            (staged / name).replace(folder / place)
        if config_first:
            (staged / CONFIG_NAME).replace(folder / CONFIG_NAME)
        if shards:
            (staged / "waiting.json").replace(folder / index)
            (folder / whole).unlink(missing_ok=True)
        else:
            (staged / whole).replace(folder / whole)
    except BaseException:
        switched = not (staged / ("waiting.json" if shards else whole)).exists()
        if not switched or (shards and (folder / whole).exists()):
            _undo(staged, folder, list(waiting.values()))
        raise

    for file in sorted(staged.iterdir(), key=lambda file: file.name != CONFIG_NAME):
        if file.name not in (index, "old-config.json"):
            file.replace(folder / file.name)
    for name in old_shards if shards else (index, *old_shards):
        (folder / name).unlink(missing_ok=True)
    _take_usual_names(staged / index, folder, {name: place for name, place in waiting.items() if name != place})


def has_other_weights(folder: Path, variant: str | None) -> bool:
    """Whether the folder has another variant's, which go by the same config."""
    entry_points = (*folder.glob("model*.safetensors"), *folder.glob("model.safetensors.index*.json"))
    return any(file.name not in _entry_points(variant) and "-of-" not in file.name for file in entry_points)


def _entry_points(variant: str | None) -> tuple[str, str]:
    infix = "" if variant is None else f".{variant}"
    return f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"


def _shards_in(index: Path) -> set[str]:
    """The files beside an index that it names. A damaged one names none."""
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()
    return {file.name for file in index.parent.glob("*.safetensors") if file.name in names}


def _shards_named_for(folder: Path, variant: str | None) -> set[str]:
    stem = re.escape(_entry_points(variant)[0].removesuffix(".safetensors"))
    pattern = rf"({_STAGING}\w+-)?{stem}-\d+-of-\d+\.safetensors"  # A save that was killed may have left some waiting.
    return {file.name for file in folder.iterdir() if re.fullmatch(pattern, file.name)}


def _write_index(index: Path, places: dict[str, str], destination: Path) -> None:
    contents = json.loads(index.read_bytes())
    contents["weight_map"] = {key: places[name] for key, name in contents["weight_map"].items()}
    destination.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
    _flush(destination)


def _undo(staged: Path, folder: Path, new_shards: list[str]) -> None:
    if (staged / "old-config.json").exists():
        (staged / "old-config.json").replace(folder / CONFIG_NAME)
    for name in new_shards:
        (folder / name).unlink(missing_ok=True)


def _take_usual_names(index: Path, folder: Path, waiting: dict[str, str]) -> None:
    """A shard has both names while the index changes. On a file system with no links, it keeps the one that it has."""
    with suppress(OSError):
        for name, place in waiting.items():
            os.link(folder / place, folder / name)
        if waiting:
            index.replace(folder / index.name)
        for place in waiting.values():
            (folder / place).unlink()


def _flush(file: Path) -> None:
    """A rename may otherwise reach the disk before the data does."""
    if file.is_file():
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
