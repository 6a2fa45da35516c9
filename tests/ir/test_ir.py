import subprocess
import sys

import pytest
import torch
from oracle import Sandwich, features, operators
from torch import nn

import lowtide
from lowtide.cli import main

TEXT = """\
lowtide-ir 1
program(
  %0 "x": float32[4, 3],
) {
  %1: float32[4, 3] = aten.sin(%0)
  %2: float32[4, 3] = aten.sin(%0)
  %3: float32[4, 3] = aten.cos(%0)
  %4: float32[4, 3] = aten.full([4, 3], 2, dtype=torch.float32)
  %5: float32[4, 3] = aten.mul.Tensor(%4, 3)
  %6: float32[4, 3] = aten.addcmul(%1, %2, %5)
  [%7: float32[2, 3], %8: float32[2, 3]] = aten.split.Tensor(%6, 2)
  return [%7, None, %8]
}
"""


def test_version_one_text_parses_and_prints_back():
    assert str(lowtide.parse(TEXT)) == TEXT


def test_a_captured_model_and_its_gradient_survive_their_text():
    model = Sandwich(lambda m, h: m.norm(h), norm=nn.BatchNorm1d(16))
    model.lower[0][3].p = 0.5
    forward = lowtide.capture(model, features())
    for program in (forward, lowtide.grad(forward)):
        assert str(lowtide.parse(str(program))) == str(program)


def test_the_cleanup_passes():
    program = lowtide.parse(TEXT)
    cleaned = lowtide.run_passes(program, ["constants", "cse", "dce"], verify=True)
    assert operators(cleaned) == ["aten.sin", "aten.full", "aten.addcmul", "aten.split.Tensor"]
    x = torch.randn(4, 3)
    first, second = (7 * x.sin()).split(2)
    torch.testing.assert_close(lowtide.run(cleaned, x), ([first, None, second],))
    assert str(program) == TEXT


def test_equal_looking_scalars_are_not_merged():
    x = torch.arange(3)
    program = lowtide.capture(lambda x: (x * 1, x * 1.0, x * 0.0, x * -0.0), x)
    assert len(lowtide.run_passes(program, ["cse"]).ops) == 4


def test_the_runner_dumps_each_pass_and_blames_a_faulty_one():
    def forget_first(program):
        return program.with_ops(program.ops[1:])

    names = []
    with pytest.raises(lowtide.IRError, match="after the pass forget_first: an operand is used"):
        lowtide.run_passes(
            lowtide.parse(TEXT),
            ["cse", forget_first],
            verify=True,
            dump=lambda name, program: names.append(name),
        )
    assert names == ["cse", "forget_first"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("lowtide-ir 1", "lowtide-ir 9", "IR version 9"),
        ("%3: float32[4, 3]", "%3: float32[3, 4]", r"results should be \(float32\[4, 3\]\)"),
        ("%3: float32", "%3: float33", "line 7: expected a dtype"),
        ("aten.cos(%0)", "aten.coz(%0)", "no operator aten.coz"),
        ("aten.cos(%0)", "aten.cos(%9)", "%9 is not defined"),
        ("aten.cos(%0)", "aten.mm(%0, %0)", "aten.mm rejects its operands"),
        ("aten.cos(%0)", "aten.cos(%0, angle=1)", "no slot angle"),
        ("%3:", "%2:", "%2 is defined twice"),
    ],
)
def test_ill_formed_text_names_its_fault(old, new, cause):
    with pytest.raises(lowtide.IRError, match=cause):
        lowtide.parse(TEXT.replace(old, new))


def test_text_cut_off_anywhere_is_an_error():
    for end in range(len(TEXT) - 2):
        with pytest.raises(lowtide.IRError):
            lowtide.parse(TEXT[:end])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_opt(tmp_path, capsys, encoding):
    path = tmp_path / "program.ir"
    path.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert main(["opt", str(path), "--passes", "cse,dce", "--dump"]) == 0
    out, err = capsys.readouterr()
    assert operators(lowtide.parse(out)).count("aten.sin") == 1
    assert "# after cse" in err


def test_opt_reports_bad_input_in_one_line(tmp_path, capsys):
    assert main(["opt", str(tmp_path / "missing")]) == 1
    (tmp_path / "program.ir").write_text(TEXT)
    assert main(["opt", str(tmp_path / "program.ir"), "-p", "magic"]) == 1
    missing, unknown = capsys.readouterr().err.splitlines()
    assert "cannot read" in missing and "no pass 'magic'" in unknown


def test_help_does_not_import_torch():
    code = "import sys, lowtide.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
