"""Saves and loads checkpoints by tensor name, so that the number of ranks may change in between.

A checkpoint is a folder whose `lowtide.json` names a subfolder with one distributed checkpoint per
rank. A save is atomic: it fills a fresh subfolder and only then replaces `lowtide.json`.

Version 2 is for sharded models, and adds "shards": the tensors of which several ranks' folders hold
a part, each with the axis along which those join.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide._torch import fsdp
from lowtide.distributed.state import stores
from lowtide.distributed.state.buffers import rebuild_buffers
from lowtide.distributed.state.ownership import Ownership
from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.ir.placement import default_generator
from lowtide.offload import store_of
from lowtide.offload.absent import Absent
from lowtide.offload.policy import LEAST_BYTES
from lowtide.offload.stored import become
from lowtide.runtime import masters
from lowtide.runtime.placement import Placement
from lowtide.support.progress import progress

VERSION, SHARDED_VERSION = 1, 2
_MANIFEST = "lowtide.json"
_PAIRS, _ATOMS = "lowtide pairs", (str, int, float, type(None))
_EXTRA_STATE = "_extra_state"
_SAVE = re.compile(r"save-[0-9a-f]{32}")


def save(ownership: Ownership, path: Any, optimizer: Optimizer | None, extra: Any) -> None:
    ownership.make_ready()
    links, weights, folder = ownership.links, ownership.weights, Path(path)
    is_first = links.rank == links.everyone[0]

    def begin(position: int) -> str:
        _as_json(extra, "extra=")
        return f"save-{uuid.uuid4().hex}"

    name = links.each("starting to save", begin)[0]

    shards: dict[str, int] = {}

    def write(position: int) -> dict[str, Any]:
        led = {weights.names[n]: weights.tensors[n] for n in ownership.led}
        tensors = {f"model.{key}": tensor.detach() for key, tensor in led.items()}
        if is_first:
            others = {k: t for k, t in weights.entries().items() if id(t) not in weights.numbers}
            tensors |= {f"model.{k}": t.detach() for k, t in others.items() if torch.is_tensor(t)}
        tensors |= {
            f"random.{links.rank}.{k}": g.get_state() for k, g in _generators(ownership).items()
        }
        described = _optimizer_entries(optimizer, led, tensors) if optimizer else {}
        for key, weight in led.items():
            if sharded := ownership.sharded.get(id(weight)):
                state = described.get(key, {}).get("state", {"tensors": {}})
                for place in (f"model.{key}", *state["tensors"].values()):
                    if fsdp.is_dtensor(tensors[place]):
                        raise ArgumentError(
                            f"cannot save {place}, which is sharded in a way of its own. Use "
                            "torch.distributed.checkpoint."
                        )
                    if tensors[place].shape == weight.shape:
                        tensors[place] = sharded.unpadded(tensors[place])
                        shards[place] = sharded.layout.dim
        stores.write(tensors, folder / name / f"rank-{links.rank}")
        return described

    with progress("saving"):
        states = {key: each for own in links.each("saving", write) for key, each in own.items()}

    def commit(position: int) -> None:
        if not is_first:
            return
        if unseen := [r for r in links.everyone if not (folder / name / f"rank-{r}").is_dir()]:
            raise ArgumentError(f"rank {unseen[0]}'s files are not in {folder}. Use a shared disk.")
        manifest = {"version": VERSION, "folder": name, "ranks": links.everyone}
        manifest |= {"version": SHARDED_VERSION, "shards": shards} if shards else {}
        plain = {k: item for k, item in weights.entries().items() if not torch.is_tensor(item)}
        manifest |= {"extra": _as_json(extra, "extra="), "model": _as_json(plain, "extra state")}
        draft = folder / name / _MANIFEST
        with open(draft, "w") as file:
            json.dump(manifest | {"optimizer": states if optimizer else None}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / _MANIFEST)
        for older in folder.iterdir():
            if _SAVE.fullmatch(older.name) and older.name != name:
                shutil.rmtree(older, ignore_errors=True)

    links.each("ending the save", commit)


def _generators(ownership: Ownership) -> dict[str, torch.Generator]:
    devices = {torch.device("cpu"), *(ownership.weights.tensors[n].device for n in ownership.held)}
    return {device.type: default_generator(device) for device in devices}


def _as_json(item: Any, what: str) -> Any:
    """`item` as JSON data. Mappings with non-string keys become pairs, to keep the keys' types."""
    if isinstance(item, Mapping):
        if all(type(key) is str and key != _PAIRS for key in item):
            return {key: _as_json(each, what) for key, each in item.items()}
        if all(isinstance(key, _ATOMS) for key in item):
            return {_PAIRS: _as_json(list(item.items()), what)}
    if isinstance(item, list | tuple):
        return [_as_json(each, what) for each in item]
    if not isinstance(item, _ATOMS):
        raise ArgumentError(f"cannot save {what} as JSON: it holds a {type(item).__name__}")
    return item


def _from_json(table: dict[str, Any]) -> Any:
    return dict(table[_PAIRS]) if _PAIRS in table else table


def _optimizer_entries(
    optimizer: Optimizer, parameters: Mapping[str, Tensor], tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Describe each parameter's optimizer state as JSON, and add its tensors to `tensors`."""
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    described: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if id(parameter) not in groups:
            continue
        options = {
            k: v for k, v in groups[id(parameter)].items() if k not in ("params", "param_names")
        }
        described[name] = {}
        for part, items in (("state", optimizer.state.get(parameter, {})), ("options", options)):
            plain = {key: item for key, item in items.items() if not torch.is_tensor(item)}
            rest = {key: f"optimizer.{name}.{part}.{key}" for key in items.keys() - plain.keys()}
            tensors |= {place: items[key] for key, place in rest.items()}
            described[name][part] = {"plain": _as_json(plain, "the optimizer"), "tensors": rest}
    return described


def load(
    ownership: Ownership, path: Any, optimizer: Optimizer | None, placement: Placement | None = None
) -> Any:
    """Load a checkpoint and return its `extra`. All ranks check names and shapes beforehand."""
    links, source = ownership.links, list[_Source]()

    def check(position: int) -> None:
        source.append(_Source(ownership, Path(path), optimizer))

    links.each(f"opening {path}", check)
    with progress("loading"):
        links.each(f"loading {path}", lambda position: source[0].load(placement))
    return source[0].manifest.get("extra")


class _Source:
    def __init__(self, ownership: Ownership, path: Path, optimizer: Optimizer | None) -> None:
        self._ownership, self._optimizer = ownership, optimizer
        self.manifest = _manifest(path)
        ranks = self.manifest.get("ranks", ())
        folders = [path / self.manifest["folder"] / f"rank-{rank}" for rank in ranks] or [path]
        indices = [*map(stores.index, folders)]
        self._index = {key: each for index in indices for key, each in index.items()}
        for key, dim in self.manifest.get("shards", {}).items():
            with stores.reading(path):
                self._index[key] = stores.Entry.joined([i[key] for i in indices if key in i], dim)
        weights = ownership.weights
        aliases: dict[int, tuple[Tensor, list[str]]] = {}
        for name, tensor in weights.entries().items():
            if torch.is_tensor(tensor) and not name.endswith(_EXTRA_STATE):
                aliases.setdefault(id(tensor), (tensor, []))[1].append(name)
        for name, tensor in zip(weights.names, weights.tensors):  # Wrappers may rename entries.
            aliases.get(id(tensor), (tensor, []))[1].append(name)
        spell = self._spelling([names for _, names in aliases.values()])
        found = [(t, self._find(t, names, spell, path)) for t, names in aliases.values()]
        others = weights.numbers.keys() - {id(weights.tensors[n]) for n in ownership.held}
        self._wanted = [(tensor, entry) for tensor, entry in found if id(tensor) not in others]
        self._stored = aliases.keys()
        if optimizer and self.manifest.get("optimizer") is None:
            raise ArgumentError(f"{path} has no optimizer state. Load it without an optimizer.")

    def _spelling(self, tensors: list[list[str]]) -> Callable[[str], str]:
        """Map the model's names to the file's, which may be of a wrapper or of a submodule."""
        prefixes = sorted({name.partition(".")[0] + "." for names in tensors for name in names})
        spellings: list[Callable[[str], str]] = ["model.{}".format]
        if not self.manifest:
            spellings = [str, *spellings, *(partial(_within, prefix) for prefix in prefixes)]
        return max(
            spellings,
            key=lambda spell: sum(any(spell(n) in self._index for n in names) for names in tensors),
        )

    def _find(
        self, tensor: Tensor, names: list[str], spell: Callable[[str], str], path: Path
    ) -> stores.Entry:
        entry = next(filter(None, map(self._index.get, map(spell, names))), None)
        if entry is None:
            raise ArgumentError(f"{path} has no tensor named {names[0]}")
        sharded = self._ownership.sharded.get(id(tensor))
        if entry.shape != (shape := sharded.layout.whole.shape if sharded else tensor.shape):
            raise ArgumentError(
                f"{names[0]} has the shape {list(shape)}, but {list(entry.shape)} in {path}"
            )
        return self._own_part(entry, tensor)

    def _own_part(self, entry: stores.Entry, weight: Tensor) -> stores.Entry:
        """All of an entry, unless it has the whole shape of a weight that is sharded here."""
        sharded = self._ownership.sharded.get(id(weight))
        if not sharded or entry.shape != (layout := sharded.layout).whole.shape:
            return entry
        span = layout.span(sharded.managed.position)
        return entry.window(layout.dim, *span, layout.shard_shape[layout.dim])

    def load(self, placement: Placement | None) -> None:
        rebuild_buffers(self._ownership.weights, self._stored)
        with torch.no_grad():
            for tensor, entry in self._wanted:
                if placement and placement.has_home(tensor):
                    placement.fill(tensor, stores.read(entry))
                elif isinstance(tensor, Absent):
                    become(tensor, TensorType.of(tensor).empty().copy_(stores.read(entry)))
                else:
                    tensor.copy_(stores.read(entry))
        self._load_extra_states()
        if self._optimizer:
            self._load_optimizer(self._optimizer)
            self._load_generators()

    def _load_extra_states(self) -> None:
        for prefix, root in self._ownership.weights.roots.items():
            for path, module in root.named_modules(prefix=prefix.rstrip(".")):
                name = f"{path}.{_EXTRA_STATE}".lstrip(".")
                if name in self.manifest.get("model", ()):
                    module.set_extra_state(self.manifest["model"][name])
                elif entry := self._index.get(f"model.{name}") or self._index.get(name):
                    module.set_extra_state(stores.read(entry))

    def _load_generators(self) -> None:
        links, saved = self._ownership.links, self.manifest["ranks"]
        rank = links.rank if saved == links.everyone else saved[0]
        for kind, generator in _generators(self._ownership).items():
            if entry := self._index.get(f"random.{rank}.{kind}"):
                generator.set_state(stores.read(entry))

    def _load_optimizer(self, optimizer: Optimizer) -> None:
        weights, saved = self._ownership.weights, self.manifest["optimizer"]
        held = {id(weights.tensors[n]): weights.names[n] for n in self._ownership.held}

        def items(part: Mapping[str, Any], left_out: Collection[str]) -> dict[str, Any]:
            places = {key: place for key, place in part["tensors"].items() if key not in left_out}
            return part["plain"] | {key: stores.read(self._index[p]) for key, p in places.items()}

        whole = optimizer.state_dict()
        whole["state"], placed = {}, {}
        optimizer.state.clear()  # Or the device would hold two states.
        for group, packed in zip(optimizer.param_groups, whole["param_groups"]):
            for parameter, key in zip(group["params"], packed["params"]):
                if entry := saved.get(held.get(id(parameter))):
                    for place in entry["state"]["tensors"].values():
                        self._index[place] = self._own_part(self._index[place], parameter)
                    placed[parameter] = self._placed_state(parameter, entry["state"]["tensors"])
                    large = [key for key, tensor in placed[parameter].items() if tensor.dim()]
                    state = items(entry["state"], large)  # `__setstate__` may look for counters.
                    whole["state"] |= {key: state} if state else {}
                    for option, item in items(entry["options"], ()).items():
                        packed[option] = tuple(item) if type(group.get(option)) is tuple else item
        optimizer.load_state_dict(whole)
        for parameter, state in placed.items():
            if state:
                optimizer.state[parameter].update(state)

    def _placed_state(self, parameter: Tensor, places: Mapping[str, str]) -> dict[str, Tensor]:
        """The state that `load_state_dict` would round to half precision, or put on the device."""
        entries = {key: self._index[place] for key, place in places.items() if key != "step"}
        has_master = masters.KEY in entries and entries[masters.KEY].dtype == masters.DTYPE
        store, state = store_of(parameter), {}
        for key, entry in entries.items():
            dtype = entry.dtype or parameter.dtype
            kind = TensorType.contiguous(entry.shape, dtype, parameter.device)
            if entry.shape == parameter.shape and TensorType.of(parameter).is_dense:
                kind = kind._replace(strides=parameter.stride())
            if store and kind.nbytes >= LEAST_BYTES:
                is_cast = kind.dtype.is_floating_point and not has_master
                kind = kind._replace(dtype=parameter.dtype) if is_cast else kind
                state[key] = store.holding(stores.read(entry), kind)
            elif has_master:
                state[key] = kind.empty().copy_(stores.read(entry))
        return state


def _within(prefix: str, name: str) -> str:
    return name.removeprefix(prefix) if name.startswith(prefix) else ""


def _manifest(path: Path) -> dict[str, Any]:
    if not (path / _MANIFEST).is_file():
        return {}
    with stores.reading(path / _MANIFEST):
        manifest = json.loads((path / _MANIFEST).read_text(), object_hook=_from_json)
        if manifest["version"] not in (VERSION, SHARDED_VERSION):
            raise ArgumentError(
                f"{path} has version {manifest['version']}; this lowtide reads {VERSION} and "
                f"{SHARDED_VERSION}"
            )
        if not _SAVE.fullmatch(manifest["folder"]) or not all(
            type(r) is int for r in manifest["ranks"]
        ):
            raise ArgumentError(f"{path / _MANIFEST} is damaged")
        return manifest
