"""The built-in acoustic models, and a user's own."""

import builtins
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from training_runs import fresh_corpus, prepare, pristine, refusal, train  # noqa: F401

from asrloss.models._build import build_model
from asrloss.models._config import ModelConfig
from asrloss.models._tdnn import _Recurrent
from asrloss.training._recogniser import Recogniser

OWN_MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self, num_features, num_outputs, stride, bias=True):
        super().__init__()
        self.conv = torch.nn.Conv1d(num_features, num_outputs, stride, stride, bias=bias)

    def forward(self, features, lengths):
        return self.conv(features.mT).mT, lengths
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", ["tdnn", "tdnn-lstm"])
@pytest.mark.parametrize("subsampling", [1, 3, 4])
def test_scores_do_not_depend_on_padding(kind, subsampling):
    torch.manual_seed(0)
    config = ModelConfig(type=kind, channels=9, layers=3, subsampling=subsampling)
    model, features = build_model(13, 7, config).eval(), torch.randn(3, 40, 13)
    together = model(features, torch.tensor([31, 23, 40]))
    alone = model(features[1:2, :23], torch.tensor([23]))
    assert alone.shape == (1, -(-23 // subsampling), 7)
    torch.testing.assert_close(together[1:2, : alone.shape[1]], alone)
    together.sum().backward()
    assert all(weight.grad.stride() == weight.stride() for weight in model.parameters())  # For DDP.


def test_the_cpus_lstm_equals_the_packed_one_that_a_gpu_runs():
    layer = _Recurrent(6, dropout=0)
    packed = pack_sequence([torch.randn(n, 6) for n in (4, 9, 1, 9)], enforce_sorted=False)
    torch.testing.assert_close(layer._one_by_one(packed).data, layer.lstm(packed)[0].data)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_tdnn_lstm_learns(precision):
    _, lines = train("model.type=tdnn-lstm", "model.lstm_layers=1", f"precision={precision}")
    assert lines[1]["objective"] < lines[0]["objective"]
    assert Recogniser.load(Path("run/checkpoint.pt")).model.lstms[0].lstm.hidden_size == 8


@pytest.mark.torchaudio
def test_conformer(monkeypatch):
    monkeypatch.setattr("asrloss.training._criteria.MANY_OUTPUTS", 2)  # It trains by `Projected`.
    _, lines = train("model.type=conformer", "model.options={num_heads: 2}")
    assert lines[1]["objective"] < lines[0]["objective"]
    model = Recogniser.load(Path("run/checkpoint.pt")).model
    assert model.conformer.conformer_layers[0].self_attn.num_heads == 2
    features = torch.randn(2, 30, 40)
    features[1, 19:] = 0
    theirs = model.output(model.conformer(model.front(features), torch.tensor([10, 7]))[0])
    torch.testing.assert_close(model(features, torch.tensor([30, 19])), theirs)
    assert "num_heads" in refusal("model.type=conformer", "model.options.num_heads=3")


@pytest.mark.torchaudio
def test_wav2letter():
    results, [line] = train("model.type=wav2letter", "epochs=1", "data.train=dev")
    assert line["frames"] == sum(cut.num_frames // 2 for cut in prepare().dev)
    assert results["parameters"] > 20e6


@pytest.mark.parametrize(
    ("error", "message"),
    [(OSError("libcudart.so: no such file"), "is a CUDA build"), (ImportError(), "install it")],
)
def test_a_torchaudio_that_does_not_import_is_explained(monkeypatch, error, message):
    def failing(name, *arguments, original=builtins.__import__, **options):
        if name.startswith("torchaudio"):
            raise error
        return original(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", failing)
    assert message in refusal("model.type=conformer")
    assert not Path("exp").exists()


def test_own_class_by_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_model.py").write_text(OWN_MODEL)
    own = "model.type=own_model:Net"
    results, _ = train(own, "model.options={stride: 3, bias: false}")
    assert results["parameters"] == 40 * 3 * 17
    assert "model.subsampling=3" in refusal(own, "model.options.stride=1")
    assert "argument 'strid'" in refusal(own, "model.options.strid=1")
    assert "has no attribute 'Nte'" in refusal("model.type=own_model.Nte")
    assert "not a subclass of torch.nn.Module" in refusal("model.type=pathlib:Path")

    del sys.modules["own_model"]
    with pytest.raises(ValueError, match=f"add {own} to the command"):
        Recogniser.load(Path("run/checkpoint.pt"))
    assert "own_model" not in sys.modules
    assert Recogniser.load(Path("run/checkpoint.pt"), [own]).model.conv.stride == (3,)


def test_a_checkpoint_does_not_pass_on_the_permission_to_run_commands():
    train("epochs=1", "data.allow_commands=true")
    path = Path("run/checkpoint.pt")
    assert not Recogniser.load(path).config.data.allow_commands
    assert Recogniser.load(path, ["data.allow_commands=true"]).config.data.allow_commands
