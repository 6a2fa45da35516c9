"""The files that `make gpu-check` writes."""

import json
import sys

import pytest

from benchmarks import gpu_check
from benchmarks.parts import Case, run_part


def case(name, code):
    return Case(name, ["-c", code])


def rows(path):
    found = [json.loads(text) for text in path.read_text().splitlines()]
    return [{key: item for key, item in row.items() if key != "seconds"} for row in found]


def test_a_part_has_one_log_and_one_file_of_results(tmp_path):
    cases = [
        case("bad", r"import os; os.write(2, b'\xff{ broken'); os._exit(3)"),
        case("good", """print(7); print('{"ms": 2}')"""),
    ]
    for _ in range(2):
        assert not run_part("part", cases, tmp_path / "out", 600, workers=1)
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["part.jsonl", "part.log"]
    log = (tmp_path / "out/part.log").read_text(encoding="utf-8").splitlines()
    assert log == ["bad: \ufffd{ broken", "good: 7", 'good: {"ms": 2}']
    assert rows(tmp_path / "out/part.jsonl") == [
        {"case": "bad", "outcome": "failed with status 3"},
        {"case": "good", "ms": 2},
        {"case": "good", "outcome": "passed"},
    ]


def test_a_result_is_on_the_disk_while_its_case_runs(tmp_path):
    code = (
        f"import os\nprint('{{}}')\nwhile not os.stat({str(tmp_path / 'p.jsonl')!r}).st_size: ..."
    )
    assert run_part("p", [case("a", code), case("b", code)], tmp_path, 60, workers=2)


def test_cases_that_run_out_of_time_are_listed(tmp_path):
    cases = [case("endless", "import time; time.sleep(600)"), case("next", "")]
    assert not run_part("part", cases, tmp_path, 1, workers=1)
    outcomes = [row["outcome"] for row in rows(tmp_path / "part.jsonl")]
    assert outcomes == ["stopped for lack of time", "not begun for lack of time"]


@pytest.mark.parametrize("chosen", [[], ["timeline", "first"]])
def test_parts_write_into_out_and_the_real_model_comes_first(tmp_path, monkeypatch, capsys, chosen):
    monkeypatch.setattr(gpu_check, "_probe", lambda: [1, 1])
    monkeypatch.setattr(sys, "argv", ["", *chosen, "--seconds", "0", "--out", str(tmp_path)])
    assert gpu_check.main() == 1
    names = chosen or [name for name, cases in gpu_check.parts(False).items() if cases]
    expected = {name + suffix for name in names for suffix in (".log", ".jsonl")}
    assert {path.name for path in tmp_path.iterdir()} == expected
    first = next(text for text in capsys.readouterr().out.splitlines() if text.startswith("{"))
    assert json.loads(first)["case"] == ("timeline-8B-full-4" if chosen else "llama-1B")
