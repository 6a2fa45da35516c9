import html
import shutil
import subprocess

import pytest
from oracle import energy, features, mlp
from torch import nn

import lowtide

HOSTILE = "<img src=x onerror=alert(1)>$x$"


def plans():
    model, x = nn.Sequential(mlp(3)), features(4096)
    model.add_module(HOSTILE, mlp(3))
    options = {"loss": energy, "memory": "40%"}
    yield lowtide.train_step(model, **options).prepare(x), "Time against memory"
    yield lowtide.train_step(model, exact=True, **options).prepare(x), "Memory over time"
    hardware = lowtide.Hardware(1e11, 1e10, 1e9)
    yield lowtide.simulate(model, x, ranks=2, hardware=hardware, loss=energy), "Timeline"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("pages"), []
    for number, (plan, heading) in enumerate(plans()):
        plan.save_html(path := folder / f"{number}.html")
        made.append((plan, heading, path))
    return made


def test_a_page_stands_alone_and_names_stay_text(pages):
    for plan, heading, path in pages:
        text = path.read_text()
        assert f"<h2>{heading}</h2>" in text and text.count("<svg") == 2
        assert html.escape(HOSTILE) in text and "<img" not in text and "<script" not in text
        assert "test_report.py:" in text and 'href="http' not in text
        assert len(str(plan).splitlines()) <= 24
    assert pages[0][0]._repr_html_().startswith("<iframe sandbox")
    with pytest.raises(lowtide.ArgumentError, match="cannot write"):
        pages[0][0].save_html(pages[0][2] / "below a file")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_it(pages, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += [f"--user-data-dir={tmp_path}", "--enable-logging=stderr", "--dump-dom"]
    for _, heading, path in pages[::2]:
        shown = subprocess.run(["chromium", *flags, path.as_uri()], capture_output=True, text=True)
        assert f'aria-label="{heading}"><svg' in shown.stdout and "<img" not in shown.stdout
        assert "CONSOLE" not in shown.stderr
