"""`asrloss train` with several criteria."""

import csv
import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from their_package import plugins  # noqa: F401

from asrloss.data._synthesis import synthesise_corpus
from asrloss.training._recogniser import Recogniser
from asrloss_cli._main import main

SMALL = "epochs=2 model.channels=16 model.layers=1 model.dropout=0.1"
SMALL += " data.max_duration=4 log.tensorboard=false"
SMALL += " decode.lm_weights=1 decode.word_penalties=0 device=cpu"


def train(options):
    arguments = f"train demo corpus=corpus {SMALL} {options}".split()
    return CliRunner().invoke(main, arguments)


def objectives(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["objective"] for line in lines]


@pytest.mark.usefixtures("plugins")
def test_one_seed_one_data_order_and_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    synthesise_corpus(Path("corpus"), {"train": (2, 4), "dev": (1, 1), "test": (1, 2)})
    seen, forward = {}, Recogniser.forward

    def watched(self, batch, *more, **options):
        if self.training:
            seen.setdefault(self.config.criterion, []).append(batch["inputs"].clone())
        return forward(self, batch, *more, **options)

    monkeypatch.setattr(Recogniser, "forward", watched)
    options = (
        "criterion=ctc,torch-ctc,asg,mix,graphs,scaled ctc.alternatives=false asg.garbage=true"
    )
    result = train(options)
    assert result.exit_code == 0, result.output
    assert len(seen["ctc"]) > 4
    for name in (
        "torch-ctc",
        "asg",
        "mix",
        "graphs",
        "scaled",
    ):  # The same utterances, under the same masks.
        torch.testing.assert_close(seen[name], seen["ctc"], rtol=0, atol=0)
    assert objectives("exp/demo/ctc") == pytest.approx(objectives("exp/demo/torch-ctc"), rel=1e-4)
    assert "exp/demo/report.html" in result.output
    with open("exp/demo/comparison.csv", newline="") as file:
        rates = {row["run"]: float(row["ter"]) for row in csv.DictReader(file)}
    assert set(rates) == set(seen)
    for name, rate in rates.items():
        assert rate == json.loads(Path("exp/demo", name, "results.json").read_text())["ter"]
        assert Recogniser.load(Path("exp/demo", name, "checkpoint.pt")).config.criterion == name
    state = Recogniser.load(Path("exp/demo/scaled/checkpoint.pt")).objective.state_dict()
    assert 0.9 < state["criterion.loss.scale"] < 1

    seen.clear()
    assert "already holds" in train("criterion=[lfmmi,ctc] out=exp/demo").output
    assert "not a file or a run" in train("criterion=lfmmi,ctc out=exp/demo/ctc").output
    assert train("criterion=lfmmi,ctc corpus=nowhere").exit_code == 1
    assert "did you mean" in train("criterion=lfmmi,scaled plugins.scaled.scal=1").output
    assert not Path("exp/demo-2").exists()
    assert not seen
    assert train(f"{options} criterion=ctc,lfmmi out=exp/demo resume=true").exit_code == 0
    assert list(seen) == ["lfmmi"]
