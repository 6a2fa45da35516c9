"""Trainer's callbacks and checkpoints see what they would without offloading or shards."""

import pytest
import torch
import transformers
from oracle import energy, features, mlp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import lowtide
import lowtide.hf
from conformance.ranks import on_ranks


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = mlp(3, 64)

    def forward(self, x):
        return {"loss": energy(self.layers(x))}


def trainer(model, folder, **options):
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "max_grad_norm": 0.01}
    args = transformers.TrainingArguments(folder, max_steps=3, save_steps=2, **usual)
    rows = [{"x": row} for row in torch.linspace(-1, 1, 32 * 64).view(32, 64)]
    return lowtide.hf.Trainer(model, args, train_dataset=rows, fuse=False, **options)


def offloading(folder):
    return {"offload": lowtide.Offload(disk=folder), "device_memory": "min"}


def test_a_callback_sees_offloaded_gradients_clipped(tmp_path):
    model, norms = Model(), []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            assert lowtide.offload.store_of(model.layers[0][1].weight.grad)
            norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())

    trainer(model, tmp_path, callbacks=[Watch()], **offloading(tmp_path)).train()
    assert norms == pytest.approx([0.01] * 3, rel=1e-3)


@pytest.mark.slow
@on_ranks(1)
def test_a_run_in_an_earlier_run_s_folder_resumes_from_its_own_state(tmp_path):
    trainer(fully_shard(Model(seed=1)), tmp_path).train()
    unbroken, resumed = Model(), Model()
    trainer(unbroken, tmp_path).train()
    trainer(resumed, tmp_path).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict())


def test_frozen_weights_are_not_saved_from_a_file_that_was_overwritten(tmp_path):
    save_file(Model().state_dict(), path := tmp_path / "base.safetensors")
    with torch.device("meta"):
        model = Model()
    model.layers[:-1].requires_grad_(False)
    step = lowtide.train_step(model, **offloading(tmp_path))
    step.load(path), step(features(8, 64))
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    with pytest.raises(lowtide.OffloadError, match="was overwritten"):
        step.save(tmp_path / "checkpoint")
