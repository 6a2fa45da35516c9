"""Offloading from a GPU to pinned memory and to a disk. The mock delays every copy."""

import copy
import gc
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from offloaded import (
    KIB,
    assert_close,
    batch,
    built,
    eager_history,
    fused_adamw,
    history,
    planned,
    stack,
)
from oracle import energy, features, mlp
from torch import optim
from torch.multiprocessing.reductions import StorageWeakRef

import lowtide
from benchmarks.meter import MIB, device_peaks
from lowtide.ir import TensorType
from lowtide.offload import store_of
from lowtide.offload.host import Host, pinned
from lowtide.parameters.checkpoints import stores
from lowtide.planner.traffic import Route


@pytest.fixture(autouse=True)
def delayed():
    mock = sys.modules.get("conformance.mockcuda")
    energy(stack(1).cuda()(batch(0, "cuda"))).backward()  # cuBLAS takes its workspaces.
    with mock.delayed_copies() if mock else nullcontext():
        yield


def places(model):
    return {store.route.name for p in model.parameters() if (store := store_of(p))}


@pytest.mark.parametrize(
    ("host", "disk", "make"), [("16MiB", False, fused_adamw), ("3MiB", True, optim.RMSprop)]
)
def test_training_is_eager_s_and_both_budgets_hold(tmp_path, host, disk, make):
    offload = lowtide.Offload(host, tmp_path if disk else None)
    model, optimizer, step = planned(offload, 1500 * KIB, make=make, max_grad_norm=0.1, exact=True)
    seen = []  # The model is built on the CPU, and follows its batch.
    peak, _ = device_peaks(lambda: seen.append(history(model, optimizer, step, "cuda", parts=2)))
    assert peak <= 1500 * KIB
    assert_close(seen[0], eager_history(make=make, device="cuda", clip=0.1, parts=2))
    assert places(model) == {"host", "disk"} - {"disk" * (not disk)}
    assert "of activations to and from" in str(step.plan)
    if mock := sys.modules.get("conformance.mockcuda"):
        assert 0 < sum(mock.pinned.values()) <= offload.host_bytes()
        del model, optimizer, step
        gc.collect()
        assert not mock.pinned


def test_the_update_leaves_room_for_the_workspace_of_cublas():
    x = batch(0, "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):  # Each stream gets a workspace.
        workspace, _ = device_peaks(lambda: x @ x.T)
    budget = workspace + 1500 * KIB
    with torch.cuda.stream(torch.cuda.Stream()):
        _, _, step = planned(lowtide.Offload("16MiB"), budget, max_grad_norm=0.1, exact=True)
        assert workspace < device_peaks(lambda: step(x))[0] <= budget


def test_the_mock_notices_a_missing_wait(mock, monkeypatch):
    _, _, step = planned(lowtide.Offload("16MiB"), 1500 * KIB, partial(stack, 3), device="cuda")
    start = Host._copy
    monkeypatch.setattr(Host, "_copy", lambda *args: (start(*args), lambda: None)[1])
    assert step(batch(0, "cuda")).isnan()


def test_a_block_is_not_reused_while_it_is_being_read():
    expected = batch(0, "cuda")
    host = Host(expected.device, Route("host", 0, 0), MIB)
    hold = partial(host.holding, kind=TensorType.of(expected))
    arrived, wait = host.read(hold(expected.cpu()))
    hold(-expected.cpu())
    wait()
    assert torch.equal(arrived, expected)


def test_with_many_threads_the_update_runs_where_its_state_lives(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    devices, adamw = set(), optim.AdamW.step

    def watched(self):
        devices.add(self.param_groups[0]["params"][0].device.type)
        return adamw(self)

    monkeypatch.setattr(optim.AdamW, "step", watched)
    watched.__module__ = adamw.__module__
    build = partial(stack, 3)
    seen = history(
        *planned(lowtide.Offload("16MiB"), 1500 * KIB, build, device="cuda", max_grad_norm=0.1),
        "cuda",
    )
    assert "cpu" in devices
    assert_close(seen, eager_history(build, device="cuda", clip=0.1), 1e-4)


def test_a_llama_from_meta_is_an_ordinary_model_afterwards(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, vocab_size=512, tie_word_embeddings=True
    )
    reference, eager = built(partial(transformers.LlamaForCausalLM, config), fused_adamw, "cuda")
    reference.save_pretrained(tmp_path / "first")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    optimizer, ids = fused_adamw(model.parameters()), torch.randint(512, (2, 32), device="cuda")
    options = {"offload": lowtide.Offload("auto"), "optimizer": optimizer, "fuse": False}
    step = lowtide.train_step(model, device_memory=2 * MIB, **options)
    step.load(tmp_path / "first")
    for _ in range(2):
        step(input_ids=ids, labels=ids, use_cache=False)
        reference(input_ids=ids, labels=ids).loss.backward()
        eager.step(), eager.zero_grad()
        step.save(tmp_path / "checkpoint", optimizer)
        step.load(tmp_path / "checkpoint", optimizer)
    assert places(model) == {"host"} and model.lm_head.weight is model.model.embed_tokens.weight
    with torch.no_grad():
        assert_close(model(ids).logits, reference(ids).logits, 1e-4)
    model.save_pretrained(tmp_path / "last")
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "last").cuda()
    torch.save(model.state_dict(), tmp_path / "state")
    for state in (
        saved.state_dict(),
        copy.deepcopy(model).state_dict(),
        torch.load(tmp_path / "state", "cpu"),
    ):
        assert_close({k: t.cuda() for k, t in state.items()}, dict(reference.state_dict()), 1e-4)
    model.load_state_dict(saved.half().state_dict())
    assert_close(dict(model.half().state_dict()), dict(saved.state_dict()), 0)


def test_a_result_may_view_an_offloaded_weight():
    model, x = mlp(2, 64).cuda(), features(8, 64).cuda()
    weight, results = model[0][1].weight, []
    expected = weight.detach().clone()

    def loss(output):
        return energy(output), (weight.detach(), weight[3].detach())

    offload = lowtide.Offload(host="16MiB")
    step = lowtide.train_step(model, loss=loss, device_memory="min", offload=offload)
    step.prepare(x)
    assert device_peaks(lambda: results.append(step(x)))[0] <= step.plan.peak_bytes
    assert store_of(weight)
    torch.testing.assert_close([each + 0 for each in results[0][1]], [expected, expected[3]])
    with pytest.raises(lowtide.ArgumentError, match="no longer a view of its weight"):
        step(results[0][1][0])


def test_a_forked_worker_gets_no_copy_of_pinned_memory(mock):
    memory = pinned(MIB, torch.device("cuda", 0))
    assert sum(mock.pinned.values()) >= len(memory) and not mock.copied_by_a_fork()


def test_a_save_holds_the_copies_of_one_file_at_a_time(monkeypatch, tmp_path):
    tensors, copies, alive = {str(n): torch.randn(256).cuda() for n in range(12)}, [], []

    def save(tensor, *args, own=torch.save, **kwargs):
        copies.append(StorageWeakRef(tensor.untyped_storage()))
        alive.append(sum(not copy.expired() for copy in copies))
        own(tensor, *args, **kwargs)

    monkeypatch.setattr(stores, "_FILE_BYTES", 3 << 10)
    monkeypatch.setattr(torch, "save", save)
    stores.write(tensors, tmp_path)
    assert len(alive) == 12 and max(alive) <= 3
    saved = {name: stores.read(entry).cuda() for name, entry in stores.index(tmp_path).items()}
    torch.testing.assert_close(saved, tensors, rtol=0, atol=0)
