"""What goes wrong with a disk gives a clear error, and loses nothing that can be kept."""

import errno
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from offloaded import KIB, assert_close, batch, contents, planned, stack

import lowtide
from lowtide.offload import files, store_of
from lowtide.parameters.optimizer import parts


@pytest.fixture
def new(tmp_path):
    disk = lowtide.Offload(disk=tmp_path / "scratch")
    return partial(planned, disk, 1500 * KIB, partial(stack, 3), exact=True, max_grad_norm=1.0)


def failing(function, code, after):
    calls = []

    def call(*args):
        calls.append(None)
        if len(calls) > after:
            raise OSError(code, os.strerror(code))
        return function(*args)

    return call


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a place"),
        ({"host": "lots"}, "host='lots'"),
        ({"host": 0}, "host=0"),
        ({"host": float("nan")}, "host=nan"),
        ({"disk": 3}, "path of a folder"),
        ({"disk": "/dev/shm"}, "is in memory"),
        ({"disk": "/proc/scratch"}, "cannot keep a scratch file"),
        ({"disk": __file__}, "cannot keep a scratch file"),
    ],
)
def test_bad_places_are_refused_at_once(options, message):
    with pytest.raises(lowtide.ArgumentError, match=message):
        lowtide.train_step(stack(1), offload=lowtide.Offload(**options))


@pytest.mark.parametrize(
    ("name", "code", "after"),
    [("_fallocate", errno.ENOSPC, 9), ("preadv", errno.EIO, 8), ("pwritev", errno.EIO, 14)],
)
def test_a_step_that_fails_can_be_run_again(new, monkeypatch, name, code, after):
    (model, optimizer, step), (*expected, twin) = new(), new()
    with monkeypatch.context() as patch:
        owner = os if hasattr(os, name) else files
        patch.setattr(owner, name, failing(getattr(owner, name), code, after))
        with pytest.raises(lowtide.OffloadError, match=f"scratch file.*{os.strerror(code)}"):
            step(batch(0))
    assert step(batch(0)) == twin(batch(0)) and any(map(store_of, model.parameters()))
    assert_close(contents(model, optimizer), contents(*expected), 0)


def test_a_file_system_without_fallocate_gets_large_writes(new, monkeypatch, tmp_path):
    (model, optimizer, step), (*expected, twin) = new(), new()
    loss, write, sizes = twin(batch(0)), os.pwritev, []
    monkeypatch.setattr(files, "_fallocate", lambda *_: False)
    assert step(batch(0)) == loss
    assert_close(contents(model, optimizer), contents(*expected), 0)
    monkeypatch.setattr(os, "pwritev", lambda *args: sizes.append(write(*args)) or sizes[-1])
    files.ScratchFile(tmp_path).new_block(20 << 20)
    assert sizes == [8 << 20, 8 << 20, 4 << 20]


def during_the_update(monkeypatch, action):
    run, calls = parts._Ring.run, []

    def watched(*args):
        calls.append(None)
        if len(calls) == 3:
            action()
        run(*args)

    monkeypatch.setattr(parts._Ring, "run", watched)


def test_ctrl_c_lets_the_update_end(new, monkeypatch):
    (model, optimizer, step), (*expected, twin) = new(), new()
    twin(batch(0))
    during_the_update(monkeypatch, partial(signal.raise_signal, signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        step(batch(0))
    signal.signal(signal.SIGINT, handler)
    assert_close(contents(model, optimizer), contents(*expected), 0)
    assert step(batch(1)) == twin(batch(1))


def test_half_an_update_is_neither_trained_on_nor_saved(new, monkeypatch, tmp_path):
    _, optimizer, step = new()
    step.save(tmp_path / "good", optimizer)
    with monkeypatch.context() as patch:
        during_the_update(patch, lambda: patch.setattr(os, "preadv", failing(None, errno.EIO, 0)))
        with pytest.raises(lowtide.OffloadError, match="cannot read"):
            step(batch(0))
    step.load(tmp_path / "good", weights_only=True)  # The optimizer's state is still in between.
    for action in (partial(step, batch(0)), partial(step.save, tmp_path / "good")):
        with pytest.raises(lowtide.OffloadError, match=r"failed halfway.*step\.load"):
            action()
    step.load(tmp_path / "good", optimizer)
    assert step(batch(0)) == new()[2](batch(0))


@pytest.mark.slow
def test_a_killed_process_leaves_nothing_behind(tmp_path):
    program = f"""if True:
        import os, lowtide, offloaded
        step = offloaded.planned(lowtide.Offload(disk={str(tmp_path)!r}), "1500KiB", exact=True)[2]
        step(offloaded.batch(0))
        os.kill(os.getpid(), 9)"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1])
    assert ended.returncode == -signal.SIGKILL and not list(tmp_path.iterdir())
