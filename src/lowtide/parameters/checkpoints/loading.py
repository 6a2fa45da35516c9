"""Loads a checkpoint or safetensors. Every rank checks all that it can before anything changes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowtide.errors import ArgumentError
from lowtide.ir import TensorType
from lowtide.offload.absent import Absent
from lowtide.offload.stored import become
from lowtide.parameters.checkpoints import generators, manifest, stores
from lowtide.parameters.checkpoints.buffers import rebuild_buffers
from lowtide.parameters.checkpoints.optimizers import SavedOptimizer
from lowtide.parameters.checkpoints.ownership import Ownership
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.parameters.placement import Placement
from lowtide.support.interrupts import interrupts_held
from lowtide.support.progress import progress

_EXTRA_STATE = "_extra_state"
_LOOSE_TENSOR = re.compile(r"tensor\d+")


def load(
    ownership: Ownership,
    path: Any,
    optimizer: Optimizer | None,
    updates: InStepOptimizer | None,
    is_strict: bool,
    placement: Placement | None = None,
) -> Any:
    """Load a checkpoint and return its `extra`. `updates` is the step's own optimizer."""
    links, sources = ownership.links, list[_Source]()
    is_own = bool(updates and optimizer is updates.wrapped)

    def check(position: int) -> None:
        sources.append(source := _Source(ownership, Path(path)))
        if is_strict:
            source.check_all_is_used(is_resumed=optimizer is not None)
        if optimizer:
            source.open_optimizer(optimizer, bool(updates and is_own and updates.has_masters))

    with progress("loading"):
        links.each(f"opening {path}", check)
        (source,), stays_half_updated = sources, False
        with interrupts_held():
            if updates:  # A load that fails from here on leaves a mixture too.
                stays_half_updated = updates.is_half_updated and updates.has_state and not is_own
                updates.is_half_updated = True
            links.each(f"loading {path}", lambda position: source.load(placement))
            if optimizer:
                generators.restore(ownership, source.index, source.manifest["ranks"])
            if updates:
                updates.is_half_updated = stays_half_updated
                updates.forget_meta_state()
    return source.manifest.get("extra")


class _Spelling(NamedTuple):
    """How a file's keys differ from the model's names. It may be of a wrapper or of a submodule."""

    added: str = ""
    removed: str = ""

    def key(self, name: str) -> str:
        return self.added + name.removeprefix(self.removed) if name.startswith(self.removed) else ""

    def names(self, keys: Iterable[str]) -> list[str]:
        own = (key for key in keys if key.startswith(self.added))
        return [self.removed + key.removeprefix(self.added) for key in own]


class _Source:
    """One rank's view of the files. Making it checks them, and the weights' names and shapes."""

    def __init__(self, ownership: Ownership, path: Path) -> None:
        self._ownership, self._path, self.manifest = ownership, path, manifest.read(path)
        self._optimizer: SavedOptimizer | None = None
        links, ranks = ownership.links, self.manifest.get("ranks", ())
        self._position = links.everyone.index(links.rank)
        self._has_same_ranks = ranks == links.everyone
        folders = [path / self.manifest["folder"] / f"rank-{rank}" for rank in ranks] or [path]
        self._verify(folders)
        self._copies: dict[str, list[stores.Entry]] = {}
        for key, entry in (pair for folder in folders for pair in stores.index(folder).items()):
            self._copies.setdefault(key, []).append(entry)
        for key, dim in self.manifest.get("shards", {}).items():
            with stores.reading(path):
                self._copies[key] = [stores.Entry.joined(self._copies[key], dim)]
        self.index = {key: copies[0] for key, copies in self._copies.items()}

        weights = ownership.weights
        aliases: dict[int, tuple[Tensor, list[str]]] = {}
        for name, tensor in weights.entries().items():
            if torch.is_tensor(tensor) and not name.endswith(_EXTRA_STATE):
                aliases.setdefault(id(tensor), (tensor, []))[1].append(name)
        for name, tensor in zip(weights.names, weights.tensors):  # Wrappers may rename entries.
            aliases.get(id(tensor), (tensor, []))[1].append(name)
        self._spelling = self._likeliest_spelling([names for _, names in aliases.values()])
        found = [(tensor, self._find_weight(tensor, names)) for tensor, names in aliases.values()]
        others = weights.numbers.keys() - {id(weights.tensors[n]) for n in ownership.held}
        self._wanted = [(tensor, entry) for tensor, entry in found if id(tensor) not in others]
        self._stored = aliases.keys()

    def _verify(self, folders: Sequence[Path]) -> None:
        """The ranks share the work. Files of versions 1 and 2 have no checksums."""
        pairs = list(zip(folders, self.manifest.get("files", ())))
        for folder, saved in pairs[self._position :: len(self._ownership.links.everyone)]:
            with stores.reading(folder):
                found = manifest.checksums(folder)
            for name in (name for name in saved if found.get(name) != saved[name]):
                raise ArgumentError(f"cannot read {folder / name}: it is damaged or missing")

    def _likeliest_spelling(self, tensors: list[list[str]]) -> _Spelling:
        prefixes = sorted({name.partition(".")[0] + "." for names in tensors for name in names})
        spellings = [_Spelling("model.")]
        if not self.manifest:
            spellings = [_Spelling(), *spellings, *(_Spelling("", each) for each in prefixes)]
        return max(
            spellings,
            key=lambda each: sum(any(each.key(n) in self.index for n in own) for own in tensors),
        )

    def _find_weight(self, tensor: Tensor, names: list[str]) -> stores.Entry:
        key = next((key for key in map(self._spelling.key, names) if key in self.index), None)
        if key is None:
            raise ArgumentError(f"{self._path} has no tensor named {names[0]}")
        sharded, saved = self._ownership.sharded.get(id(tensor)), self.index[key].shape
        if saved != (shape := sharded.layout.whole.shape if sharded else tensor.shape):
            raise ArgumentError(
                f"{names[0]} has the shape {list(shape)}, but {list(saved)} in {self._path}"
            )
        if id(tensor) in self._ownership.weights.numbers or self._has_same_ranks:
            return self._find(key, tensor)
        return self.index[key]  # The first rank's buffers go to all, as under DDP.

    def _find(self, key: str, weight: Tensor | None) -> stores.Entry:
        """This rank's own copy of a tensor, or its part if that has a sharded weight's shape."""
        entry, *others = copies = self._copies[key]
        if self._has_same_ranks:
            entry = copies[self._position % len(copies)]
        elif any(not torch.equal(stores.read(entry), stores.read(other)) for other in others):
            raise self._tied_to_its_ranks(key)
        sharded = self._ownership.sharded.get(id(weight))
        if not sharded or entry.shape != (layout := sharded.layout).whole.shape:
            return entry
        span = layout.span(sharded.managed.position)
        return entry.window(layout.dim, *span, layout.shard_shape[layout.dim])

    def _tied_to_its_ranks(self, what: str) -> ArgumentError:
        return ArgumentError(
            f"each rank has saved a {what} of its own in {self._path}, so it can be loaded only on "
            f"{len(self.manifest['ranks'])} ranks"
        )

    def check_all_is_used(self, is_resumed: bool) -> None:
        """Refuse to drop a stored tensor. The loss's are left out if only a model's are wanted."""
        weights = self._ownership.weights
        known = {*weights.entries(), *weights.names}
        unused = [name for name in self._spelling.names(self.index) if name not in known]
        if not self.manifest:
            unused = [name for name in unused if not self._is_obsolete(name)]
        elif "" in weights.roots and not is_resumed:
            outer = tuple(filter(None, self.manifest.get("roots") or ()))
            unused = [n for n in unused if not (n.startswith(outer) or _LOOSE_TENSOR.fullmatch(n))]
        if unused:
            raise ArgumentError(
                f"{self._path} has {unused[0]}{' and more' * (len(unused) > 1)}, for which the "
                "model has no place. If the step calls a module that the model does not hold, call "
                "step.prepare first. To leave such tensors out, pass strict=False."
            )

    def _is_obsolete(self, name: str) -> bool:
        """Published files hold buffers that their modules have since come to compute."""
        path, _, last = name.rpartition(".")
        for prefix, root in self._ownership.weights.roots.items():
            module = dict(root.named_modules(prefix=prefix.rstrip("."))).get(path)
            ignored = getattr(root, "_keys_to_ignore_on_load_unexpected", None) or ()
            if any(re.search(pattern, name) for pattern in ignored):
                return True
            if module is not None and getattr(module, last, False) is not None:
                return True
        return False

    def open_optimizer(self, optimizer: Optimizer, has_masters: bool) -> None:
        if (saved := self.manifest.get("optimizer")) is None:
            raise ArgumentError(
                f"{self._path} has no optimizer state. Load it without an optimizer."
            )
        weights, shared = self._ownership.weights, self.manifest.get("shared", [None])
        if not self._has_same_ranks and any(each != shared[0] for each in shared):
            raise self._tied_to_its_ranks("state for the optimizer as a whole")
        own = shared[self._position % len(shared)]
        held = {weights.names[n]: weights.tensors[n] for n in self._ownership.held}
        self._optimizer = SavedOptimizer(optimizer, saved, own, held, self._find, has_masters)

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
            self._optimizer.restore()

    def _load_extra_states(self) -> None:
        for prefix, root in self._ownership.weights.roots.items():
            for path, module in root.named_modules(prefix=prefix.rstrip(".")):
                name = f"{path}.{_EXTRA_STATE}".lstrip(".")
                if name in self.manifest.get("model", ()):
                    module.set_extra_state(self.manifest["model"][name])
                elif entry := self.index.get(f"model.{name}") or self.index.get(name):
                    module.set_extra_state(stores.read(entry))
