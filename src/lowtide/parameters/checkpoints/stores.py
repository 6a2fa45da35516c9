"""Reads and writes files of named tensors. A rank reads only the tensors that it needs."""

from __future__ import annotations

import json
import pickle
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from lowtide.errors import ArgumentError
from lowtide.offload import Store, store_of
from lowtide.offload.disk import check_sources
from lowtide.offload.stored import backing_of

_METADATA = ".metadata"
_FILE_BYTES = 512 << 20
"""The most in one file, unless that has a single tensor."""
_PLAIN_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    *(
        ("pathlib" + inner, f"{kind}Path")
        for inner in ("", "._local")
        for kind in ("Posix", "Windows")
    ),
}
_METADATA_MODULES = tuple(f"torch.distributed.checkpoint.{n}" for n in ("metadata", "filesystem"))
_METADATA_CLASSES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "_StorageInfo", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
}


class Entry(NamedTuple):
    """Where a tensor is stored: a safetensors file, or a `torch.distributed.checkpoint` folder."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    pieces: tuple[tuple[Entry, int, int], ...] = ()
    """If any, it is these ranges of other entries along `dim`, by start and length, then zeros."""
    dim: int = 0

    @staticmethod
    def joined(shards: Sequence[Entry], dim: int) -> Entry:
        pieces = tuple((shard, 0, shard.shape[dim]) for shard in shards)
        shape = _resized(shards[0].shape, dim, sum(length for *_, length in pieces))
        return shards[0]._replace(shape=shape, pieces=pieces, dim=dim)

    def window(self, dim: int, start: int, length: int, padded: int) -> Entry:
        """A range along `dim`. Reading it skips the shards that lie outside."""
        whole = self.pieces if self.pieces and self.dim == dim else [(self, 0, self.shape[dim])]
        pieces, at = [], 0
        for entry, first, size in whole:
            low, high = max(start - at, 0), min(start + length - at, size)
            if low < high:
                pieces.append((entry, first + low, high - low))
            at += size
        pieces = pieces or [(whole[0][0], 0, 0)]
        return self._replace(shape=_resized(self.shape, dim, padded), pieces=(*pieces,), dim=dim)


def _resized(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles a distributed checkpoint's index, allowing only that format's own classes."""

    def find_class(self, module: str, name: str) -> Any:
        is_record = module in _METADATA_MODULES and name in _METADATA_CLASSES
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_record or is_dtype or (module, name) in _PLAIN_GLOBALS):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with open(Path(self.path) / _METADATA, "rb") as file:
            return _MetadataUnpickler(file).load()


class _Writer(dcp.FileSystemWriter):
    """Writes many files, since PyTorch keeps each tensor's copy on the host until its file ends."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # Pinned copies would stay cached.

    def write_data(self, plan: Any, planner: Any) -> Any:
        results, naming = [], plan.storage_data
        for number, items in enumerate(_in_files(plan.items)):
            own = replace(naming, prefix=f"{naming.prefix}{number}_")
            part = replace(plan, items=items, storage_data=own)
            results += super().write_data(part, planner).wait()
        done: Any = torch.futures.Future()
        done.set_result(results)
        return done


def _in_files(items: Iterable[Any]) -> Iterator[list[Any]]:
    together, taken = list[Any](), 0
    for item in items:
        size = item.tensor_storage_size() or 0
        if together and taken + size > _FILE_BYTES:
            yield together
            together, taken = [], 0
        together.append(item)
        taken += size
    yield together


class _Releasing(dcp.DefaultSavePlanner):
    """Keeps only one offloaded tensor at a time in the process's memory while they are written."""

    def __init__(self, stores: Collection[Store]) -> None:
        super().__init__()
        self._stores = stores

    def resolve_data(self, write_item: Any) -> Any:
        for store in self._stores:
            store.release()
        return super().resolve_data(write_item)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except ArgumentError:
        raise
    except (Exception, dcp.CheckpointException) as error:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise ArgumentError(f"cannot read {path}: {cause}") from error


def index(path: Path) -> dict[str, Entry]:
    """The tensors in a safetensors file, a folder of them, or a distributed checkpoint."""
    with reading(path):
        if (path / _METADATA).is_file():
            metadata = _Reader(path).read_metadata()
            _check_lengths(path, metadata.storage_data.values())
            records = metadata.state_dict_metadata.items()
            tensors = [
                (k, metadata)
                for k, metadata in records
                if isinstance(metadata, dcp.TensorStorageMetadata)
            ]
            return {
                k: Entry(path, k, tuple(metadata.size), metadata.properties.dtype)
                for k, metadata in tensors
            }
        entries = {}
        for file in _safetensors_files(path):
            with safetensors.safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    entries[key] = Entry(file, key, tuple(opened.get_slice(key).get_shape()))
        return entries


def _check_lengths(folder: Path, places: Iterable[Any]) -> None:
    ends = dict(sorted((place.relative_path, place.offset + place.length) for place in places))
    for name, end in ends.items():
        if (folder / name).stat().st_size < end:
            raise ArgumentError(f"cannot read {folder / name}: it is cut short")


def _safetensors_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # A folder may also hold adapters, other precisions, or shards from an earlier save.
    if (listing := path / "model.safetensors.index.json").is_file():
        return [
            path / name
            for name in sorted({*json.loads(listing.read_text())["weight_map"].values()})
        ]
    if files := sorted(path.glob("model.safetensors")) or sorted(path.glob("*.safetensors")):
        return files
    raise ArgumentError(f"there are neither safetensors nor a checkpoint at {path}")


def read(entry: Entry) -> Tensor:
    if not entry.pieces:
        return _read_whole(entry)
    tensor, at = None, 0
    for source, start, length in entry.pieces:
        piece = read(source).narrow(entry.dim, start, length)
        tensor = piece.new_zeros(entry.shape) if tensor is None else tensor
        tensor.narrow(entry.dim, at, length).copy_(piece)
        at += length
    assert tensor is not None
    return tensor


def _read_whole(entry: Entry) -> Tensor:
    with reading(entry.path):
        if entry.dtype is None:
            with safetensors.safe_open(entry.path, "pt") as opened:
                return opened.get_tensor(entry.key)
        tensor = torch.empty(entry.shape, dtype=entry.dtype)
        dcp.load({entry.key: tensor}, storage_reader=_Reader(entry.path), no_dist=True)
        return tensor


def write(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write this rank's own checkpoint. A collective save would send pickles between ranks."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            homes = {name: backing_of(tensor) for name, tensor in tensors.items()}
            used = {store for tensor in tensors.values() if (store := store_of(tensor))}
            check_sources(used)
            dcp.save(homes, storage_writer=_Writer(folder), planner=_Releasing(used), no_dist=True)
            check_sources(used)
    except dcp.CheckpointException as error:  # Not a subclass of `Exception`.
        raise next(iter(error.failures.values()))[0] from None
