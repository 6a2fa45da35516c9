"""Saves and restores each rank's generators: PyTorch's, Python's, NumPy's and the modules' own."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowtide.ir.placement import default_generator
from lowtide.parameters.checkpoints import stores
from lowtide.parameters.table import Parameters


class _Generator(NamedTuple):
    get_state: Callable[[], Tensor]
    set_state: Callable[[Tensor], Any]
    seed: Callable[[int], Any]


def _generators(table: Parameters) -> dict[str, _Generator]:
    devices = {torch.device("cpu"), *(param.stored.device for param in table.held())}
    own = {device.type: default_generator(device) for device in devices}
    for prefix, root in table.roots.items():
        for path, module in root.named_modules(prefix=prefix.rstrip(".")):
            held = vars(module).items()
            own |= {f"{path}.{name}": g for name, g in held if isinstance(g, torch.Generator)}
    return {
        **{kind: _Generator(g.get_state, g.set_state, g.manual_seed) for kind, g in own.items()},
        "python": _Generator(lambda: _encoded(random.getstate()), _set_python_s, random.seed),
        "numpy": _Generator(
            lambda: _encoded(np.random.get_state(legacy=False)),
            lambda state: np.random.set_state(_decoded(state)),
            np.random.seed,
        ),
    }


def _encoded(state: Any) -> Tensor:
    text = json.dumps(state, default=np.ndarray.tolist)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _decoded(state: Tensor) -> Any:
    return json.loads(state.numpy().tobytes())


def _set_python_s(state: Tensor) -> None:
    version, words, gauss = _decoded(state)
    random.setstate((version, tuple(words), gauss))


def _digest(state: Tensor, salt: int = 0) -> int:
    return int.from_bytes(hashlib.sha256(state.numpy().tobytes() + b"%d" % salt).digest()[:4])


def states(table: Parameters) -> dict[str, Tensor]:
    rank = table.ranks.rank
    return {
        f"random.{rank}.{k}": generator.get_state() for k, generator in _generators(table).items()
    }


def restore(table: Parameters, index: Mapping[str, stores.Entry], ranks: Sequence[int]) -> None:
    """Give each rank its own states back. All ranks call it.

    If the ranks have changed, those whose generators agree now will agree afterwards, and others
    will not. If all agree now and the saved ones did not, each replica gets numbers of its own.
    """
    here, generators = table.ranks, _generators(table)
    now = here.each(
        "comparing generators",
        lambda: {kind: _digest(generator.get_state()) for kind, generator in generators.items()},
    )
    for kind, generator in generators.items():
        entries = {r: index[key] for r in ranks if (key := f"random.{r}.{kind}") in index}
        if list(ranks) == here.everyone and here.rank in entries:
            generator.set_state(stores.read(entries[here.rank]))
        elif entries:
            saved = list({_digest(s): s for s in map(stores.read, entries.values())}.values())
            groups = list(dict.fromkeys(digests.get(kind) for digests in now))
            group = groups.index(now[here.everyone.index(here.rank)][kind])
            group = here.row if len(groups) == 1 < len(saved) else group
            if group < len(saved):
                generator.set_state(saved[group])
            else:
                generator.seed(_digest(saved[0], group))
