"""TRL's SFTTrainer waits for the device only where it logs. These need TRL beside the mock."""

import importlib
import logging
import os
import sys
from functools import wraps
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.testing import assert_close

import lowtide.hf
from conformance.ranks import run_ranks
from lowtide.hf.metrics import _Unread

trl = pytest.importorskip("trl")


def run(home, folder, **options):
    """The log and the weights, the waits of the steps between two logs, and the warnings."""
    from trl_trainers import outcome, trainer

    mock, waits = sys.modules["conformance.mockcuda"], {}

    class Counting(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            waits[state.global_step] = mock.waits()

    options |= {"use_cpu": False, "dataloader_pin_memory": False, "budget": "1GiB"}
    subject = trainer(home, "SFT", folder, max_steps=6, logging_steps=3, **options)
    subject.add_callback(Counting())
    with patch.object(logging.getLogger("lowtide"), "warning") as warning:
        history, weights = outcome(subject)
    weights = {name: weight.detach().cpu() for name, weight in weights.items()}
    said = [text % tuple(args) for (text, *args), _ in warning.call_args_list if "waits" in text]
    return (history, weights), waits[6] - waits[4], said


def unknown_runs(folder):
    """With a subclass that looks at the batch, and with a TRL whose source is another."""

    class Looking(trl.SFTTrainer):
        def training_step(self, model, inputs, *args):
            assert inputs["input_ids"].is_cuda
            return super().training_step(model, inputs, *args)

    class Lean(Looking, lowtide.hf.Trainer): ...

    @wraps(theirs := trl.SFTTrainer.compute_loss)
    def compute_loss(*args, **kwargs):
        return theirs(*args, **kwargs)

    yield "Looking.training_step", run(SimpleNamespace(SFTTrainer=Lean), folder)
    with patch.object(trl.SFTTrainer, "compute_loss", compute_loss):
        yield "SFTTrainer of TRL", run(lowtide.hf, folder)


def all_runs(folder, options):
    dist.destroy_process_group()
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"
    # The mock runs no Triton. The output layer is still given the labelled positions alone.
    assert importlib.import_module("trl.trainer.utils")._use_triton(torch.device("cuda"))
    sys.modules["trl.kernels.chunked_logprob"]._use_triton = lambda device: False
    plain = run(trl, folder, **options)
    if not options:
        return plain, run(lowtide.hf, folder), [*unknown_runs(folder)]
    with patch.object(_Unread, "has_arrived", return_value=False):
        return plain, run(lowtide.hf, folder, **options), []


PACKED = {"packing": True, "max_length": 128, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("options", [{}, PACKED], ids=["padded", "packed, on a busy device"])
def test_sft_waits_for_nothing_between_two_logs(tmp_path, mock, options):
    ((plain, lean, unknown),) = run_ranks(1, all_runs, str(tmp_path), options)
    assert_close(lean[0], plain[0], rtol=1e-3, atol=1e-4)
    assert plain[1] >= 8 and lean[1:] == (0, [])
    for cause, (outcome, waits, (warning,)) in unknown:
        assert_close(outcome, plain[0], rtol=1e-3, atol=1e-4)
        assert waits and f"waits for the device, which is slower, as {cause}" in warning
