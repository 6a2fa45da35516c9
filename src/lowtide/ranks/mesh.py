"""`Ranks`: the processes that run one step together, as a mesh with named axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist

from lowtide.errors import ArgumentError, RankError
from lowtide.ranks.agreement import Agreement
from lowtide.ranks.transport import Transport

USUAL_SECONDS = 1800.0


class Ranks:
    """A mesh of `[replica, shard, stage]`, and this process's place in it. By default it is alone.

    A *row* is one pipeline, and has a batch of its own. Without a pipeline, it is one rank.
    """

    def __init__(
        self,
        mesh: Any = (((0,),),),
        seconds: float = USUAL_SECONDS,
        error: type[RankError] = RankError,
    ) -> None:
        self.mesh, self._seconds = np.array(mesh), seconds
        self.everyone: list[int] = self.mesh.ravel().tolist()
        self.rows: list[list[int]] = self.mesh.reshape(-1, self.mesh.shape[-1]).tolist()
        self.transport = Transport(self.everyone, seconds, error)
        self.agreement = Agreement(self.transport)
        self.rank = self.transport.rank
        self.replica, self.shard, self.stage = np.argwhere(self.mesh == self.rank)[0].tolist()
        self.row = self.replica * self.mesh.shape[1] + self.shard

    @property
    def stages(self) -> list[int]:
        """The ranks of this one's pipeline."""
        return self.rows[self.row]

    @property
    def shards(self) -> list[int]:
        """The ranks that hold one copy of a sharded weight with this one."""
        return self.mesh[self.replica, :, self.stage].tolist()

    @property
    def replicas(self) -> list[int]:
        """The ranks that hold the same shards as this one."""
        return self.mesh[:, self.shard, self.stage].tolist()

    @property
    def is_first(self) -> bool:
        return self.rank == self.everyone[0]

    def agree(self, topic: str, item: Any = None) -> dict[int, Any]:
        """Wait until all ranks have come to `topic`. Returns each one's `item`, which is JSON."""
        return self.agreement.agree(topic, item)

    def each(self, topic: str, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `work`, row by row. A failure on one is raised on all."""
        with self.agreement.reporting(f"while {topic}"):
            item = work()
        return [*self.agree(topic, item).values()]

    def with_shards(self, grid: list[list[int]], seconds: float) -> Ranks:
        """These ranks, given that weights are sharded along the rows of `grid`."""
        if self.mesh.shape[-1] == 1:
            return Ranks(np.array(grid)[..., None], seconds, self.transport.error)
        if np.ravel(grid).tolist() != (own := self.mesh[..., self.stage].ravel().tolist()):
            raise ArgumentError(
                f"the model is sharded over the ranks {grid}, but this stage has the ranks {own}. "
                'Give Pipeline(group=) a mesh with a "pp" axis, and fully_shard its other axes.'
            )
        mesh = self.mesh.reshape(len(grid), len(grid[0]), -1)
        return Ranks(mesh, self._seconds, self.transport.error)


class SimulatedRanks(Ranks):
    """The ranks of one pipeline, which this process plays in turn."""

    def __init__(self, stages: int) -> None:
        super().__init__()
        self.mesh = np.arange(stages).reshape(1, 1, -1)
        self.everyone = list(range(stages))
        self.rows = [self.everyone]

    def each(self, topic: str, work: Callable[[], Any]) -> list[Any]:
        results = []
        for rank in self.everyone:
            self.rank = self.stage = rank
            results.append(work())
        return results


def pipeline_mesh(group: Any) -> np.ndarray:
    """The mesh for `Pipeline(group=)`, with all its other axes taken as replicas."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError(
            "a pipeline needs torch.distributed: start the program with torchrun, and call "
            "torch.distributed.init_process_group() first"
        )
    if isinstance(group, dist.DeviceMesh):
        names = group.mesh_dim_names or ()
        ranks = group.mesh.movedim(names.index("pp") if "pp" in names else -1, -1).numpy()
    elif group is None or isinstance(group, dist.ProcessGroup):
        ranks = np.array(dist.get_process_group_ranks(group or dist.group.WORLD))
    else:
        raise ArgumentError(f"group= must be a process group or a DeviceMesh, not {group!r}")
    if dist.get_rank() not in ranks:
        raise ArgumentError(f"rank {dist.get_rank()} is not in the pipeline's group")
    return ranks.reshape(-1, 1, ranks.shape[-1])
