"""Rows that cannot reach a result are left out of products, and the results stay eager's."""

import copy
import random
import re
from unittest.mock import patch

import peft
import pytest
import torch
from padding import (
    IGNORED,
    WORDS,
    Model,
    assert_like_eager,
    batch,
    flat,
    random_case,
    with_a_third_real,
)
from torch.testing import assert_close

import lowtide
import lowtide.hf
from conformance import skipping, zoo
from conformance.judge import peak_bytes
from conformance.skipping import at_any_size
from lowtide.compiler.ranking import Ranking
from lowtide.split import WHOLE, Split
from lowtide.split.skipping import kernels


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 16)) for n in range(160)]
)
def test_random_masks_labels_and_losses(seed, interpreted):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    model, draw = random_case(choose)
    batches = [draw() for _ in range(3)]
    split = choose([WHOLE, Split(2), Split(1, 2048), Split(3, 512)])
    with at_any_size(choose([1, 3])), patch.object(Ranking, "lowest", split):
        assert_like_eager(model, batches, "min", fuse=choose([True, False]))


@pytest.mark.parametrize(
    "choice",
    [
        *(
            {"attention": name}
            for name in ("flags", "bias", "causal", "lowest bias", "lowest fill")
        ),
        *({"middle": name} for name in ("norm by hand", "normalize", "function", "tokens first")),
        {"middle": "layer norm by hand"},
        *({"attention": name} for name in ("two masks", "causal and a bias")),
        *({"loss": name} for name in ("smoothed", "by class", "weighted", "where", "pooled")),
        {"drop": 0.1, "causal": False},
    ],
    ids=str,
)
def test_padding_is_skipped_in_every_layer(choice):
    with at_any_size():
        plan = assert_like_eager(Model(**choice).double(), [with_a_third_real()])
    assert plan.skipped_share == pytest.approx(2 / 3)
    assert not re.search(r"\b(add)?mm\(", plan.code) and "are computed" not in str(plan)


@pytest.mark.parametrize(
    "middle",
    [
        *("unit length", "logarithm", "root", "top three", "above the least", "inverse cube"),
        "narrow factor",
    ],
)
def test_zeros_do_not_reach_an_op_that_would_make_a_nan_of_them(middle):
    with at_any_size():
        assert assert_like_eager(Model(middle=middle).double(), [with_a_third_real()]).skipped_share


def test_a_backward_that_makes_something_of_zeros():
    with at_any_size():
        assert_like_eager(Model(middle="biased backward").double(), [with_a_third_real()])


def test_a_bad_pick_is_reported_by_the_model_s_own_op():
    class Picking(Model):
        def forward(self, ids, places, real):
            return self.logits(ids, real).index_select(1, places).sum()

    ids, _, real = batch()
    with at_any_size(), pytest.raises(RuntimeError, match="index_select"):
        lowtide.train_step(Picking(), "1GiB")(ids, torch.tensor([1, 99]), real)


@pytest.mark.parametrize("attention", ["lowest bias", "two masks", "causal and a bias"])
def test_a_labelled_query_that_sees_no_key_attends_to_all(attention):
    ids, labels, real = batch(padding="none", labelled=1)
    real[:, :5], labels[:, :4], labels[:, 7:] = False, IGNORED, IGNORED
    real[:, 9:] = False
    with at_any_size():
        assert_like_eager(Model(attention).double(), [(ids, labels, real)])


def test_one_plan_serves_every_count_and_says_what_it_skipped():
    with at_any_size():
        step = lowtide.train_step(model := Model(), "1GiB")
        step(*batch(padding="none", labelled=1))
        model.zero_grad()
        plan = step.plan
        assert not plan.skipped_share and "skipped" not in str(plan)
        step(*with_a_third_real())
    assert step.plan is plan and "skipped 66.7%" in str(plan)


def test_the_plan_names_what_needs_all_rows():
    with at_any_size():
        plan = lowtide.train_step(Model(middle="centred"), "1GiB").prepare(*batch())
    assert "cannot reach the loss are computed, as aten.sub.Tensor at padding.py" in str(plan)


@pytest.mark.parametrize("options", [{"exact": True}, {"find_nan": True}])
def test_some_options_skip_nothing(options):
    with at_any_size():
        assert not assert_like_eager(Model().double(), [batch()], **options).skipped_share


def test_returned_logits_are_whole():
    class Both(Model):
        def forward(self, ids, labels, real):
            return flat(logits := self.logits(ids, real), labels, real), logits

    model, args = Both(), with_a_third_real()
    with at_any_size():
        assert_close(lowtide.train_step(model, loss=lambda out: out)(*args)[1], model(*args)[1])
        assert_close(lowtide.compile(model)(*args)[1], model(*args)[1])


def test_the_drop_in_skips_too():
    model, args = Model().double(), with_a_third_real()
    expected = torch.autograd.grad(model(*args), model.inner[0].weight)
    with at_any_size():
        (lean := lowtide.compile(model, "1GiB"))(*args).backward()
    assert_close(model.inner[0].weight.grad, expected[0])
    assert lean.plan.skipped_share == pytest.approx(2 / 3)


@pytest.mark.parametrize("which", [0, 1])
def test_a_bad_index_in_padding_still_raises(which):
    args = with_a_third_real()
    args[which][0, -1] = WORDS
    with at_any_size(), pytest.raises(IndexError):
        lowtide.train_step(Model(), "1GiB")(*args)


def test_new_sizes_are_served_by_a_family():
    model = Model().double()
    step = lowtide.train_step(ours := copy.deepcopy(model), "1GiB")
    with at_any_size():
        for sizes in [(4, 10), (5, 14), (3, 11), (6, 9), (7, 13), (4, 15)]:
            model(*(args := batch(*sizes))).backward()
            step(*args)
            assert step.plan.skipped_share
    assert_close(*([p.grad for p in each.parameters()] for each in (ours, model)))
    assert step._step.compiler.searches <= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 24), (24, 64), (400, 16)])
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9, 1])
def test_a_sum_over_live_rows_is_rounded_once(dtype, shape, share):
    flags = torch.rand(40).repeat_interleave(5) < share
    left, right = (torch.randn(200, n).mul(flags[:, None]).to(dtype) for n in shape)
    exact = left.double().t() @ right.double()
    with at_any_size():
        ours = kernels.sum_over_live_rows.kernel(flags, left.t(), right)
        total = kernels.add_over_live_rows.kernel(torch.ones(shape), flags, left.t(), right)
    assert_close(ours.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)
    assert_close(total.double(), exact + 1, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", pytest.param("bert", marks=pytest.mark.slow)])
def test_a_model_of_the_zoo(name):
    outcome = skipping.check(name)
    assert outcome.verdict.value == "equal" and outcome.detail.strip().endswith("skipped.")


@pytest.mark.parametrize("memory", ["1GiB", "min"])
def test_autocast(memory):
    model, args = Model(), with_a_third_real()
    step = lowtide.train_step(ours := copy.deepcopy(model), memory)
    with at_any_size(), torch.autocast("cpu"):
        expected = model(*args)
        assert peak_bytes(lambda: assert_close(step(*args), expected, rtol=0.02, atol=0))
    expected.backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (ours, model)), rtol=0.05, atol=0.05)
    assert step.plan.skipped_share > 0.6


def test_offloading_and_the_update_inside_the_step(tmp_path):
    ours = copy.deepcopy(model := Model().double())
    own, theirs = (torch.optim.SGD(each.parameters(), 0.01) for each in (ours, model))
    step = lowtide.train_step(ours, "1GiB", optimizer=own, offload=lowtide.Offload(disk=tmp_path))
    for _ in range(3):
        with at_any_size():
            loss = step(*(args := with_a_third_real()))
        (expected := model(*args)).backward()
        theirs.step()
        theirs.zero_grad()
        assert_close(loss, expected.detach())
    assert step.plan.skipped_share == pytest.approx(2 / 3)


def test_adapters_under_trainer(tmp_path):
    def trained(kind, **options):
        torch.manual_seed(0)
        adapters = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(zoo.build("llama"), adapters)
        lengths = torch.randint(3, 16, (12, 1))
        ids, real = torch.randint(1, 50, (12, 16)), torch.arange(16) < lengths
        columns = ids, real.long(), ids.masked_fill(~real, IGNORED)
        rows = [dict(zip(["input_ids", "attention_mask", "labels"], row)) for row in zip(*columns)]
        arguments = zoo.hf.TrainingArguments(
            tmp_path, 4, optim="sgd", learning_rate=0.1, use_cpu=True, save_strategy="no"
        )
        (trainer := kind(model, arguments, train_dataset=rows, **options)).train()
        return trainer

    with at_any_size():
        ours, theirs = trained(lowtide.hf.Trainer, memory="1GiB"), trained(zoo.hf.Trainer)
    assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.plan.skipped_share > 0.2
