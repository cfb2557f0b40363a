"""Turning files, folders and globs into a sorted list of files."""

import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from patchloom.errors import InputError, listed
from patchloom.feedback import note

PathLike = str | os.PathLike[str]

TABLE_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".dat", ".lvm", ".parquet", ".pq", ".npy", ".npz", ".ts"),
    *(".xlsx", ".xlsm", ".xls", ".ods", ".wav", ".flac", ".edf", ".bdf", ".tdms", ".mat", ".hea"),
    *(".jsonl", ".ndjson", ".h5", ".hdf5", ".uff", ".unv", ".uff58", ".mf4", ".mdf"),
)
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".mpo", ".jfif", ".ppm", ".pgm", ".jp2", ".heic", ".heif"),
)
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|holdout)([ _-]?(set|data|images))?", re.I)


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def are_paths(data: Any) -> bool:
    return is_path(data) or (isinstance(data, list | tuple) and len(data) > 0 and all(map(is_path, data)))


def find_files(paths: PathLike | Sequence[PathLike], suffixes: Collection[str]) -> list[Path]:
    """Named files as they are, and what folders and globs hold with those suffixes, in sorted order."""
    found: list[Path] = []
    for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(name).expanduser()
        if path.exists() and not path.is_dir():
            found.append(path)
            continue
        matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]
        if not matches:
            raise InputError(f"there is no file or folder {name}")
        files = {file for match in matches for file in _walk(match) if file.suffix.lower() in suffixes}
        if not files:
            raise InputError(f"{name} holds no files of the kinds read here: {listed(suffixes, 40)}")
        found += sorted(files, key=str)
    return found


def class_folders(files: list[Path], given: Sequence[PathLike]) -> dict[Path, str]:
    """Each file's class: its first folder below the one that all share, or below a folder such as train or val."""
    if any(Path(path).is_file() for path in given) and len({file.parent for file in files}) < 2:
        return {}
    absolute = [Path(os.path.abspath(file)) for file in files]
    root = Path(given[0]).absolute() if len(given) == 1 and Path(given[0]).is_dir() else os.path.commonpath(absolute)
    parts = [file.relative_to(os.path.abspath(root)).parts for file in absolute]
    tops = {names[0] for names in parts if names[1:]}
    if tops and all(map(_SPLIT.fullmatch, tops)) and any(names[2:] for names in parts):
        parts = [names[1:] for names in parts]
    classes = {file: names[0] for file, names in zip(files, parts, strict=True) if len(names) > 1}
    if classes and len(classes) < len(files):
        note(f"{len(files) - len(classes):,} files in {root} are in no class folder, and are left out")
    return classes


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    seen = set()
    for folder, inner, files in os.walk(path, followlinks=True):
        seen.add(os.path.realpath(folder))
        visible = (name for name in inner if not name.startswith((".", "__MACOSX")))
        inner[:] = [name for name in visible if os.path.realpath(Path(folder, name)) not in seen]
        yield from (Path(folder, name) for name in files if not name.startswith((".", "~$")))
