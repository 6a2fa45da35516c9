"""`lowtide.json`, which names the subfolder with one distributed checkpoint for each rank.

Version 2 adds "shards": the tensors of which several ranks' folders hold a part, each with the axis
along which those join. Version 3 adds "files", "roots", "shared", "kind" and "checksum".
"""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowtide.errors import ArgumentError
from lowtide.parameters.checkpoints import stores

VERSION, NAME = 3, "lowtide.json"
SUBFOLDER = re.compile(r"save-[0-9a-f]{32}")
_PAIRS, _ATOMS = "lowtide pairs", (str, int, float, type(None))
_CHUNK_BYTES = 1 << 20


def read(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The manifest of a checkpoint. Empty if `folder` is something else."""
    if not (path := Path(folder, NAME)).is_file():
        return {}
    with stores.reading(path):
        manifest = json.loads(saved := path.read_text(), object_hook=_from_json)
        if manifest["version"] not in range(1, VERSION + 1):
            raise ArgumentError(
                f"{folder} has version {manifest['version']}; this lowtide reads 1 to {VERSION}"
            )
        has_ranks = all(type(rank) is int for rank in manifest["ranks"])
        is_intact = manifest["version"] < 3 or _checksum(json.loads(saved)) == manifest["checksum"]
        if not (has_ranks and is_intact and SUBFOLDER.fullmatch(manifest["folder"])):
            raise ArgumentError(f"{path} is damaged")
        return manifest


def text(contents: Mapping[str, Any]) -> str:
    return json.dumps({**contents, "checksum": _checksum(contents)})


def _checksum(contents: Mapping[str, Any]) -> int:
    rest = {key: item for key, item in contents.items() if key != "checksum"}
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def checksums(folder: Path) -> dict[str, int]:
    """The CRC-32 of each file in a rank's folder."""
    found = {}
    for path in folder.iterdir():
        with path.open("rb") as file:
            found[path.name] = 0
            while chunk := file.read(_CHUNK_BYTES):
                found[path.name] = zlib.crc32(chunk, found[path.name])
    return found


def as_json(item: Any, what: str) -> Any:
    """`item` as JSON data. Mappings with non-string keys become pairs, to keep the keys' types."""
    if isinstance(item, Mapping):
        if all(type(key) is str and key != _PAIRS for key in item):
            return {key: as_json(member, what) for key, member in item.items()}
        if all(isinstance(key, _ATOMS) for key in item):
            return {_PAIRS: as_json(list(item.items()), what)}
    if isinstance(item, list | tuple):
        return [as_json(member, what) for member in item]
    if not isinstance(item, _ATOMS):
        raise ArgumentError(f"cannot save {what} as JSON: it holds a {type(item).__name__}")
    return item


def _from_json(table: dict[str, Any]) -> Any:
    return dict(table[_PAIRS]) if _PAIRS in table else table
