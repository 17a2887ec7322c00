"""`asrloss check` passes on this build and fails on a wrong criterion."""

import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import asrloss
from asrloss.checking import _suite
from asrloss.cli import _check
from asrloss.cli._check import check


@pytest.mark.backends("cpu")
def test_every_check_passes(backend):
    result = CliRunner().invoke(check, "--device=cpu")
    assert result.exit_code == 0, result.output
    assert f"instruction set: {asrloss.build_info()['instruction_set']} " in result.output
    rows = [line.split("  ")[0] for line in result.output.splitlines() if " ok " in line]
    layers = ["ConvTransduce1d", "ConvTransduce1d, viterbi"]
    assert rows == [*_suite.CRITERIA, "graph_score, log", "graph_score, tropical", *layers]


@pytest.mark.backends("emulated")
def test_the_checks_of_a_gpu(backend, monkeypatch):
    monkeypatch.setattr(_suite, "CRITERIA", {"ASG": _suite.CRITERIA["ASG"]})
    monkeypatch.setattr(_check, "current_gpu", lambda: (torch.device("cpu"), "A card"))
    result = CliRunner().invoke(check, "--device=cuda")
    assert result.exit_code == 0, result.output
    assert "A card " in result.output
    assert result.output.count(" ok ") == 5


def test_a_gpu_that_was_asked_for_must_be_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(check, "--device=cuda")
    assert result.exit_code == 1
    assert "no GPU was checked: torch sees none" in result.output


def test_every_public_criterion_is_checked():
    public = {name for name in asrloss.__all__ if name.endswith("Loss")}
    assert {type(build()).__name__ for build in _suite.CRITERIA.values()} == public


def test_the_command_needs_no_training_package():
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['lhotse', 'pydantic', 'yaml', 'scipy', 'soundfile']))\n"
        "from asrloss.checking import _suite\n"
        "from asrloss.cli._main import main\n"
        "_suite.CRITERIA = {'CTC': _suite.CRITERIA['CTC']}\n"
        "main(['check'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "All checks passed." in result.stdout


def _steeper(scores):
    return scores + 0.01 * (scores - scores.detach())


def _steeper_in_float32(scores):
    return _steeper(scores) if scores.dtype == torch.float32 else scores


def _short_of_range(scores):
    return scores.clamp_min(-87) if scores.dtype == torch.float32 else scores


def _broken(scores):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("flaw", "reported", "not_reported"),
    [
        (_steeper, "finite differences: GradcheckError: wrong gradient", "float32, "),
        (_steeper_in_float32, "float32, ordinary scores", "finite differences"),
        (_short_of_range, "float32, 100 x randn", "ordinary"),
        (_broken, "RuntimeError: no such kernel", "All checks passed"),
    ],
)
def test_a_wrong_criterion_fails(monkeypatch, flaw, reported, not_reported):
    class Wrong(asrloss.CTCLoss):
        def forward(self, scores, *arguments, **options):
            return super().forward(flaw(scores), *arguments, **options)

    criteria = {"wrong": lambda: Wrong(num_tokens=6, reduction="none")}
    monkeypatch.setattr(_suite, "CRITERIA", criteria)
    result = CliRunner().invoke(check, "--device=cpu")
    assert result.exit_code == 1
    assert reported in result.output
    assert not_reported not in result.output
    assert "checks failed for: wrong\n" in result.output
