"""`train_step` on one rank of a pipeline."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide.api.step import Path, chosen_optimizer
from lowtide.compiler.compiler import Compiler
from lowtide.cost import foreign
from lowtide.distributed.pipeline import weighting
from lowtide.distributed.pipeline.batch import Batch, Model
from lowtide.distributed.pipeline.memory import rank_memory
from lowtide.distributed.pipeline.options import Pipeline
from lowtide.distributed.pipeline.plan import PipelinePlan, save_trace
from lowtide.distributed.pipeline.planner import Planner, RankExecutable
from lowtide.distributed.pipeline.runtime import Runtime
from lowtide.distributed.pipeline.stale import Copies
from lowtide.distributed.pipeline.totals import Totals
from lowtide.errors import ArgumentError, PipelineError
from lowtide.parameters.checkpoints import loading, manifest, saving
from lowtide.parameters.checkpoints.ownership import Ownership
from lowtide.parameters.optimizer.in_step import InStepOptimizer
from lowtide.ranks.transport import Links, grid_of
from lowtide.runtime.loss import checked_scale
from lowtide.schedules.jobs import UPDATE, Job
from lowtide.schedules.simulation import JobTimes, Span
from lowtide.support.interrupts import cleanly_interruptible

_ADVICE = {
    "batch shapes": "Give all ranks of a pipeline the same batch.",
    "operations": "Their models, modes and Python random seeds must be the same.",
    "batch contents": "Give all ranks of a pipeline the same batch.",
    "settings": "All must make the same call, with the same model and Pipeline.",
}


class PipelinedStep:
    """One rank's part of a pipelined step. All ranks call the same methods in the same order."""

    def __init__(
        self,
        model: Callable[..., Any],
        loss: Callable[[Any], Any],
        optimizer: InStepOptimizer | None,
        compiler: Compiler,
        pipeline: Pipeline,
    ) -> None:
        self._model = Model.of(model, loss, compiler, pipeline)
        self._optimizer = optimizer
        if optimizer:
            optimizer.check_is_per_weight("in a pipeline")
        self._links = links = Links(grid_of(pipeline.group), pipeline.seconds)
        pipeline.candidates(len(links.pipeline))
        memory = partial(rank_memory, links, self._model.weights, pipeline.device_bytes)
        self._planner = Planner(self._model, self._optimizer, links, memory)
        self._known_ownership: Ownership | None = None
        self._job_times: JobTimes | None = None
        self.loss_scale: float | Tensor = 1.0
        """Multiplies the gradients, not the returned loss."""
        self.plan: PipelinePlan | None = None
        """The plan last used."""

    @cleanly_interruptible
    def prepare(self, /, *args: Any, **kwargs: Any) -> PipelinePlan:
        """Cut the model and plan a step for these arguments, without running it."""
        batch, _, executable = self._plan("prepare", args, kwargs)
        batch.undo()
        return executable.plan

    @cleanly_interruptible
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Add the gradients into `.grad` of this rank's parameters. Under `no_grad`, evaluate."""
        batch, reports, executable = self._plan("step", args, kwargs)
        optimizer = self._optimizer if torch.is_grad_enabled() else None
        with optimizer.all_or_none() if optimizer else nullcontext():
            try:
                self._ownership.make_ready()
                with _torch.plain_dispatch(), torch.no_grad():
                    self._run(batch, reports, executable, optimizer)
            except BaseException:
                batch.undo()
                raise
            self._copies.drop_if_written()
            if optimizer and not optimizer.is_paused:
                self._copies.drop()
        return batch.parts[-1].bindings.result

    @cleanly_interruptible
    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the forward alone, and return what a step would."""
        with torch.no_grad():
            return self(*args, **kwargs)

    def accumulate(self) -> AbstractContextManager[None]:
        """Calls in this block add to the gradients, and update nothing."""
        return self._optimizer.paused() if self._optimizer else nullcontext()

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm=`, the norm of all ranks' last gradients, before clipping."""
        return self._optimizer.grad_norm if self._optimizer else None

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters on this rank. A tied weight is on each rank that reads it."""
        weights = self._model.weights
        return ((weights.names[n], weights.tensors[n]) for n in self._ownership.held)

    def parameters(self) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_parameters())

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm of all ranks' gradients together, which is returned."""
        return self._ownership.clip(self.parameters(), max_norm, float(norm_type))

    def state_dict(self) -> dict[str, Any]:
        """Gather the whole model's state on the first rank's CPU. Empty on the others."""
        return self._ownership.gather()

    def save(
        self,
        path: Path,
        optimizer: torch.optim.Optimizer | None = None,
        extra: Any = None,
        *,
        weights_only: bool = False,
    ) -> None:
        """Write a checkpoint into a folder that all ranks see; see `TrainStep.save`."""
        optimizer = chosen_optimizer(optimizer, self._optimizer, weights_only)
        saving.save(self._ownership, path, optimizer, extra, self._optimizer)

    def load(
        self,
        path: Path,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        weights_only: bool = False,
        strict: bool = True,
    ) -> Any:
        """Read this rank's share from safetensors or a checkpoint; see `TrainStep.load`."""
        own = None if manifest.read(path).get("optimizer") is None else self._optimizer
        optimizer = chosen_optimizer(optimizer, own, weights_only)
        extra = loading.load(self._ownership, path, optimizer, self._optimizer, strict)
        self._copies.drop(frozen_too=True)
        return extra

    def save_trace(self, path: Path) -> None:
        """Write the last step as a Chrome trace. One rank may call this alone."""
        if not self._job_times:
            raise ArgumentError("no step has run yet; plan.save_trace writes a simulated one")
        save_trace(self._job_times, path)

    @property
    def _ownership(self) -> Ownership:
        if not self._planner.layout:
            raise ArgumentError(
                "the model is not cut yet: call step.prepare(...) with a batch first"
            )
        if not self._known_ownership:
            weights, layout = self._model.weights, self._planner.layout
            holders = layout.holders(len(weights.names))
            self._known_ownership = Ownership(weights, holders, layout.placement, self._links)
        return self._known_ownership

    @cached_property
    def _copies(self) -> Copies:
        return Copies(self._ownership)

    def _plan(
        self, purpose: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Batch, list[Any], RankExecutable]:
        links, options = self._links, self._model.options
        batches: list[Batch] = []

        def record(position: int) -> dict[str, Any]:
            checked_scale(self.loss_scale, self._optimizer is not None)
            if self._optimizer:
                self._optimizer.check_is_whole()
                self._optimizer.refresh()
                self._optimizer.check_is_ready()
                self._optimizer.check_is_per_weight("in a pipeline")
            batches.append(batch := Batch(self._model, args, kwargs, links.grid))
            chosen = (options.schedule, options.micro_batches, options.chunks, options.cuts)
            mode = f"{purpose} with{'' if torch.is_grad_enabled() else 'out'} gradients"
            mode += " that accumulate" if self._optimizer and self._optimizer.is_paused else ""
            return batch.describe() | {
                "settings": f"{mode} of {len(self._model.weights.names)} parameters by {chosen}",
                "seeds": [part.seeds for part in batch.parts],
                "terms": batch.terms() if len(links.grid) > 1 else [],
                "samples": batch.samples,
            }

        try:
            reports = links.each("recording the step", record)
            _check_agreement(links, reports)
            executable = self._planner.plan(batches[0], links.position)
        except BaseException:
            for batch in batches:
                batch.undo()
            raise
        self.plan = executable.plan
        return batches[0], reports, executable

    def _run(
        self,
        batch: Batch,
        reports: list[Any],
        executable: RankExecutable,
        optimizer: InStepOptimizer | None,
    ) -> None:
        links, ownership, start = self._links, self._ownership, time.perf_counter()
        firsts = reports[:: len(links.pipeline)]
        terms, samples = ([each[key] for each in firsts] for key in ("terms", "samples"))
        shares = weighting.shares(terms, samples, self._model.options.per_micro_batch)
        trained = {
            n: ownership.weights.tensors[n] for n in ownership.held if n in executable.reached
        }
        with links.running(lambda: "making room for its gradients"):
            totals = Totals(trained, {n: ownership.sharers[n][0] == links.rank for n in trained})
        scale, seeds = (
            float(self.loss_scale) * shares[links.replica],
            firsts[links.replica]["seeds"],
        )
        runtime = Runtime(
            executable.pipeline, executable.codes, batch, links, totals.tensors, seeds, scale
        )
        try:
            with links.running(lambda: str(runtime.job)):
                with foreign.repeating():
                    runtime.run()
                # No weight changes unless every rank has got this far.
                losses = links.each("running its last jobs", lambda _: runtime.results.loss())
                if optimizer and not optimizer.is_paused:
                    optimizer.is_half_updated = (
                        True  # Other ranks may update, whatever happens here.
                    )
                if executable.reached:
                    self._update(runtime, totals)
                if optimizer and optimizer.waits:
                    optimizer.finish(ownership.clip)
        except BaseException as error:
            totals.discard(error)
            raise
        found = [loss for loss in losses if loss is not None]
        with links.running(lambda: "sharing the step's results"):
            runtime.results.publish(links, sum(s * loss for s, loss in zip(shares, found) if s))
        times = [(job, begun - start, ended - start) for job, begun, ended in runtime.times]
        ranks = links.each("ending the step", lambda _: times)
        spans = [Span(Job(*job), i, *span) for i, own in enumerate(ranks) for job, *span in own]
        self._job_times = JobTimes(spans, len(ranks))

    def _update(self, runtime: Runtime, totals: Totals) -> None:
        """Finish the gradients and step the optimizer. Ranks sum tied weights in one order."""
        ownership = self._ownership
        groups = defaultdict(list)
        for number in totals.tensors:
            stages = ownership.holders[number]
            groups[len(stages) > 1, *stages].append(number)
        for (_, *stages), numbers in sorted(groups.items()):
            stage = next(s for s in stages if ownership.placement[s] == self._links.position)
            runtime.job, start = Job(UPDATE, stage), time.perf_counter()
            if len(sharers := ownership.sharers[numbers[0]]) > 1:
                self._links.add_up(
                    [totals.tensors[n] for n in numbers], sharers, f"in {runtime.job}"
                )
            for number in numbers:
                totals.settle(number)
                if self._optimizer and not self._optimizer.waits:
                    self._optimizer.update([ownership.weights.tensors[number]])
            runtime.times.append((runtime.job, start, time.perf_counter()))


def _check_agreement(links: Links, reports: Sequence[Any]) -> None:
    by_rank = dict(zip(links.everyone, reports))
    for topic, advice in _ADVICE.items():
        for first, *others in [links.everyone] if topic == "settings" else links.grid:
            for rank in others:
                if (found := by_rank[rank][topic]) != by_rank[first][topic]:
                    raise PipelineError(
                        f"the ranks recorded different {topic} before the first job: rank {first} "
                        f"has {by_rank[first][topic]}, and rank {rank} has {found}. {advice}"
                    )
