"""The zoo's architectures under `fully_shard` on two ranks, against FSDP2's own steps."""

from __future__ import annotations

import warnings
from functools import partial

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from conformance import Outcome, Verdict, device, zoo
from conformance.judge import judge, worst
from conformance.ranks import run_ranks

names = zoo.names


def _on_one_rank(name: str) -> Outcome:
    hf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    mesh = init_device_mesh(device(), (2,))

    def build() -> torch.nn.Module:
        model = zoo.build(name)
        scalars = {parameter for parameter in model.parameters() if not parameter.dim()}
        fully_shard(model, mesh=mesh, ignored_params=scalars)  # It cannot shard those.
        if hasattr(model, "set_reduce_scatter_unused_params"):  # Or layer drop would crash FSDP2.
            model.set_reduce_scatter_unused_params(True)
        torch.manual_seed(1 + dist.get_rank())  # Each rank has its own batches and masks.
        return model

    train = partial(zoo.train, build, partial(zoo.batch_for, name))
    return judge(partial(train, zoo.whole), train(zoo.by_backward))


def check(name: str) -> Outcome:
    if device() != "cpu" and not torch.version.cuda:
        return Outcome(Verdict.SKIPPED, "FSDP2's own step does not run on the mock")
    return worst(run_ranks(2, _on_one_rank, name))
