"""liger-kernel as it is published, on its own and under Trainer. The mock interprets it."""

import copy

import pytest
import torch
import transformers
from liger_kernel.transformers import LigerCrossEntropyLoss, LigerKLDIVLoss
from oracle import Sandwich, assert_like_eager, features
from transformers.models.llama import modeling_llama

import lowtide.hf
from lowtide.record.recorder import Recorder

LOSSES = {
    "cross entropy": lambda h: LigerCrossEntropyLoss()(h * 2, torch.arange(len(h)).cuda()),
    "a divergence": lambda h: LigerKLDIVLoss()(h.log_softmax(-1), h.detach().cos().softmax(-1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_whose_backward_asks_for_its_gradient(name):
    def build():
        return Sandwich(lambda m, h: h * LOSSES[name](h)).cuda()

    assert_like_eager(build, lambda: [features(6).cuda()], tolerance=1e-4, steps=2, fuse=False)


@pytest.fixture
def unpatched_afterwards():
    """Liger patches transformers for the whole process."""
    owners = [modeling_llama, modeling_llama.LlamaForCausalLM]
    before = [dict(vars(owner)) for owner in owners]
    yield
    for owner, members in zip(owners, before):
        for name in (name for name in members if vars(owner)[name] is not members[name]):
            setattr(owner, name, members[name])


@pytest.mark.parametrize("fuses_the_loss", [True, False])
def test_trainer_with_liger_s_kernels(fuses_the_loss, tmp_path, monkeypatch, unpatched_afterwards):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model = transformers.LlamaForCausalLM(config)
    samples = [torch.randint(64, (length,)) for length in (5, 5, 5, 5, 7, 6)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_liger_kernel=True,
        liger_kernel_config={"fused_linear_cross_entropy": fuses_the_loss},
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    arguments._n_gpu = 1
    recordings, dispatch = set(), Recorder.__torch_dispatch__

    def counting(self, *args, **kwargs):
        recordings.update([self] if type(self) is Recorder else [])
        return dispatch(self, *args, **kwargs)

    def trained(trainer, **options):
        data = [{"input_ids": sample, "labels": sample} for sample in samples]
        trainer(own := copy.deepcopy(model), arguments, train_dataset=data, **options).train()
        return own.state_dict()

    monkeypatch.setattr(Recorder, "__torch_dispatch__", counting)
    expected, actual = trained(transformers.Trainer), trained(lowtide.hf.Trainer, fuse=False)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert not torch.equal(actual["lm_head.weight"].cpu(), model.lm_head.weight)
    assert len(recordings) <= (4 if fuses_the_loss else 1)  # Its chunks go by the length.
