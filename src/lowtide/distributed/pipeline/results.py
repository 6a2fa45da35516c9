"""Joins the micro-batches' outputs and buffer updates, and gives them to every rank."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.distributed.pipeline.batch import Batch
from lowtide.distributed.pipeline.bodies import Body
from lowtide.distributed.pipeline.program import PipelineProgram, size_of
from lowtide.ir import TensorType, kernels
from lowtide.parameters.stamps import write_back
from lowtide.ranks.mesh import Ranks
from lowtide.record.tensors.placeholder import make_real


def result_bytes(bodies: Sequence[Body]) -> int:
    """The most that `Results` holds: every micro-batch's values, and two copies of the batch's."""
    each = [[*body.program.outputs, *body.program.writes.values()] for body in bodies]
    return 3 * sum(size_of(value.type.packed() for value in values) for values in each)


class Results:
    """Collects a step's outputs and buffer updates. The buffers change only in `publish`."""

    def __init__(self, batch: Batch, pipeline: PipelineProgram) -> None:
        self._batch, self._pipeline = batch, pipeline
        self._outputs: dict[tuple[int, int], Tensor] = {}
        """By micro-batch and position."""
        self._written: dict[Hashable, Tensor] = {}

    def inputs(self, part: int) -> list[Tensor]:
        """A recording's inputs, with the buffer updates of earlier micro-batches applied."""
        trace, bindings = self._batch.parts[part][:2]
        written = trace.program.writes if part else {}
        pairs = bindings.inputs.items()
        return [self._written.get(_place(t), t) if v in written else t for v, t in pairs]

    def _targets(self, micro_batch: int) -> list[Tensor]:
        part = self._batch.parts[self._batch.micro_batches[micro_batch].part]
        return [part.bindings.inputs[value] for value in part.trace.program.writes]

    def add(self, micro_batch: int, values: Mapping[int, Tensor]) -> None:
        count, targets = len(self._pipeline.bodies[micro_batch].joins), self._targets(micro_batch)
        for position, tensor in values.items():
            if position < count:
                copy = kernels.copy_as(tensor, TensorType.of(tensor).packed())
                self._outputs[micro_batch, position] = copy
            else:
                target = targets[position - count]
                self._written[_place(target)] = kernels.copy_as(tensor, TensorType.of(target))

    def loss(self) -> float | None:
        """The loss, on the last stage's rank. Skips unlabelled micro-batches, which give NaN."""
        if (0, 0) not in self._outputs:
            return None
        shares = enumerate(batch.share for batch in self._batch.micro_batches)
        return sum(share * float(self._outputs[j, 0]) for j, share in shares if share)

    def publish(self, ranks: Ranks, loss: float) -> None:
        """Make the returned placeholders real, and carry out the writes, on every rank."""
        pipeline, writes = self._pipeline, {}
        for j, body in enumerate(pipeline.bodies):
            for holder, stage in zip(pipeline.table.placement, pipeline.stages[body]):
                source, outputs = ranks.stages[holder], []
                for position, value in stage.results.items():
                    if position >= len(body.joins):
                        target = self._targets(j)[position - len(body.joins)]
                        writes[_place(target)] = source, target
                    elif position:
                        blank = value.type.packed()
                        outputs.append(self._outputs.setdefault((j, position), blank.empty()))
                _broadcast(ranks, outputs, source)
        for source in ranks.stages:
            own = {place: target for place, (rank, target) in writes.items() if rank == source}
            if source != ranks.rank:
                self._written |= {place: TensorType.of(t).empty() for place, t in own.items()}
            _broadcast(ranks, [self._written[place] for place in own], source)
            for place, target in own.items():
                write_back(target, self._written[place])
        first, *others = self._batch.parts[-1].returned
        make_real(first, TensorType.of(first).packed().empty().fill_(loss).detach())
        for position, placeholder in enumerate(others, 1):
            make_real(placeholder, self._joined(position).to(placeholder.dtype).detach())

    def _joined(self, position: int) -> Tensor:
        micro_batches = self._batch.micro_batches
        join = micro_batches[0].body.joins[position]
        pieces = [self._outputs.pop((j, position)) for j in range(len(micro_batches))]
        if isinstance(join, int):
            return torch.cat(pieces, join)
        if join == "same":
            return pieces[0]
        is_narrow = TensorType.of(pieces[0]).is_narrow
        total = torch.zeros_like(pieces[0], dtype=torch.float32 if is_narrow else None)
        whole = sum(batch.share for batch in micro_batches)
        for piece, micro_batch in zip(pieces, micro_batches):
            if micro_batch.share:
                total.add_(piece, alpha=micro_batch.share / whole if join == "mean" else 1)
        return total


def _broadcast(ranks: Ranks, tensors: Sequence[Tensor], source: int) -> None:
    others = [rank for rank in ranks.stages if rank != source]
    ranks.transport.broadcast(tensors, [source, *others], "to share the step's results")


def _place(tensor: Tensor) -> Hashable:
    return _torch.storage_id(tensor), tensor.storage_offset(), TensorType.of(tensor)
