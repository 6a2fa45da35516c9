import io
import logging
import os
import sys
import time
from functools import partial

import pytest
import torch
from oracle import FORMS, Sandwich, assert_like_eager, features, mlp, state_of
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import lowtide
from benchmarks.meter import peak_bytes
from lowtide.autodiff.templates import registered_rules
from lowtide.support import progress


def test_verify_compares_with_eager_and_leaves_no_trace():
    model = Sandwich(
        lambda self, h: self.drop(self.norm(h)), norm=nn.BatchNorm1d(16), drop=nn.Dropout()
    )
    step, x = lowtide.train_step(model, "min"), features()
    step(x)
    before, draws = state_of(model), torch.get_rng_state()
    result = step.verify(x)
    assert {"loss", "gradient of lower.0.1.weight", "new norm.running_var"} < result.errors.keys()
    assert max(result.errors.values()) < 1e-5
    assert_close((state_of(model), torch.get_rng_state()), (before, draws), rtol=0, atol=0)


def test_verify_names_a_wrong_gradient():
    step = lowtide.train_step(Sandwich(lambda _, h: h.sin()))
    lowtide.register_rule("aten.sin")(lambda grad, result, x: grad)
    try:
        with pytest.raises(lowtide.VerificationError, match=r"gradient of lower\..* differs most"):
            step.verify(features())
    finally:
        registered_rules.clear()


@pytest.mark.parametrize(
    ("middle", "op"), [(lambda _, h: h.log(), "log"), (lambda _, h: (h * 0).sqrt(), "mul")]
)
def test_the_first_op_to_give_a_nan_is_named(middle, op):
    with pytest.raises(FloatingPointError, match=rf"aten\.{op}.* at .*test_debugging.py:\d+.* NaN"):
        lowtide.train_step(Sandwich(middle), find_nan=True)(features())


def test_memory_that_is_not_set_yet_is_no_nan():
    def middle(_, h):
        torch.full((32, 16), torch.nan, device="cpu").numpy()
        out = h.new_empty(h.shape)
        out[:8], out[8:] = h[:8], h[8:]
        return out

    model, x = Sandwich(middle), features()
    assert_close(lowtide.compile(model, find_nan=True)(x), model(x))


def test_planning_again_is_logged_with_its_reason(caplog):
    model = Sandwich(lambda self, h: self.act(h * self.gain), gain=2.0, act=torch.sin)
    step = lowtide.train_step(model)

    def reason(rows=8):
        caplog.clear()
        with caplog.at_level(logging.INFO, "lowtide"):
            step.prepare(features(rows))
        return "".join(line for line in caplog.messages if "again" in line)

    assert reason() == reason() == ""
    assert "float32[8, 16] has become float32[9, 16]" in reason(9)
    model.gain = 3.0
    assert "aten.mul.Tensor at" in reason(9)
    model.act = torch.cos
    assert "it runs aten.cos at" in reason(9)
    model.lower.requires_grad_(False)
    assert "12 tensors need a gradient, and 24 did" in reason(9)


@pytest.mark.parametrize(("is_terminal", "seconds"), [(True, 0.4), (True, 0), (False, 0.4)])
def test_only_a_long_wait_on_a_terminal_shows(monkeypatch, is_terminal, seconds):
    monkeypatch.setattr(progress, "PATIENCE", 0.15)
    monkeypatch.setattr(progress, "_TICK", 0.02)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    with progress.progress("planning"):
        time.sleep(seconds)
    assert (
        ("lowtide: planning" in screen.getvalue())
        == bool(screen.getvalue())
        == bool(is_terminal and seconds)
    )


def labelled_and_read(self, h):
    with torch.profiler.record_function("mine"):
        return h * 2 if h.sum() > 0 else h


@pytest.mark.parametrize("static", [False, True])
def test_steps_run_under_a_profiler_that_records_shapes(static):
    check = partial(assert_like_eager, lambda: Sandwich(labelled_and_read), static=static)
    with torch.profiler.profile(record_shapes=True) as profiler:
        check(memory="1GiB", steps=2)
        layers = mlp()
        whole, part = lowtide.compile(lambda x: ((h := layers(x)), h[1:]))(features())
    assert_close(part, whole[1:])
    assert "lowtide: recording" in {event.name for event in profiler.events()}


def test_a_profiler_sees_the_kernels_that_ran_and_not_the_recorded_ones():
    step = lowtide.train_step(Sandwich(lambda _, h: h.erf()))
    step(features())
    with torch.profiler.profile() as profiler:
        step(features())
    assert sum(event.name == "aten::erf" for event in profiler.events()) == 1


def test_a_profiler_sees_the_memory_that_a_recording_takes():
    model = Sandwich(lambda _, h: h * h.detach().repeat(512, 1).sin().sum().item())
    step, x = lowtide.train_step(model), features()
    assert peak_bytes(lambda: step.prepare(x)) >= 512 * x.nbytes


@pytest.mark.filterwarnings("ignore:Error detected")
def test_anomaly_detection_changes_no_result_and_still_finds_a_nan():
    def with_inner_gradient(self, h):
        return h + torch.autograd.grad(h.atan().sum(), h, create_graph=True)[0]

    with torch.autograd.set_detect_anomaly(True):
        assert_like_eager(lambda: Sandwich(with_inner_gradient), lambda: (features(37),))
        for form in FORMS:
            with pytest.raises(RuntimeError, match="returned nan values"):
                form(Sandwich(lambda _, h: (h * 0).abs().sqrt()))(features())


class CosineForSine(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (torch.cos if func is torch.ops.aten.sin.default else func)(*args, **kwargs or {})


def test_a_dispatch_mode_holds_inside_the_model_and_is_refused_around_it():
    def under_mode(self, h):
        with CosineForSine():
            return h + h.detach().sin()

    assert_like_eager(lambda: Sandwich(under_mode))
    for form in FORMS:
        with CosineForSine(), pytest.raises(lowtide.CaptureError, match="mode CosineForSine"):
            form(Sandwich())(features())
        with FlopCounterMode(display=False), pytest.warns(UserWarning, match="misses ops"):
            form(Sandwich())(features())


def test_text_that_is_passed_on_names_no_folder(tmp_path):
    model, x = Sandwich(), features(256)
    lowtide.train_step(model, "min").prepare(x).save_html(tmp_path / "plan.html")
    for text in ((tmp_path / "plan.html").read_text(), str(lowtide.capture(model, x))):
        assert "oracle.py" in text and os.path.dirname(os.path.dirname(__file__)) not in text
