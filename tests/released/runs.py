"""The training runs behind the stored checkpoints. A test resumes each where it was saved."""

import os

import torch
import torch.distributed as dist
import transformers as hf
from released.models import Regressor, energy, rows, stack
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowtide

EXTRA = {"steps": 2, "milestones": {3: 0.5}, "note": None}
KINDS = {"plain": torch.float32, "masters": torch.bfloat16, "sharded": torch.float32}
"""The folder of each checkpoint of `train_step`, and its weights' dtype."""


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.05, betas=(0.8, 0.9))


def sharded_among_ranks(model):
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def step_and_optimizer(kind, weights=None):
    model = stack()
    if weights:
        model.load_state_dict(weights)
    model = sharded_among_ranks(model.to(KINDS[kind]))
    optimizer = adamw(model.parameters()) if weights else torch.optim.AdamW(model.parameters())
    options = {"optimizer": optimizer, "master_weights": kind == "masters"}
    return lowtide.train_step(model, loss=energy, **options), optimizer


def trainer(folder, weights=None, **options):
    """Four steps of a sharded model on one batch, which both ranks have."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    model = Regressor()
    if weights:
        model.body.load_state_dict(weights)
    usual = {"max_steps": 4, "learning_rate": 0.05, "per_device_train_batch_size": 1}
    usual |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = hf.TrainingArguments(folder, **usual | options)
    return lowtide.hf.Trainer(sharded_among_ranks(model), args, train_dataset=[{"x": rows()}] * 8)
