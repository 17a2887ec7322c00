"""`criterion=transducer` and `criterion=tdt`: training, and the commands on their runs."""

import json
from pathlib import Path

import pytest
import torch
from objectives import LENGTHS, LEXICON, TEXTS, objective
from training_runs import (  # noqa: F401
    command,
    configure,
    fresh_corpus,
    pristine,
    refusal,
    train,
)

import asrloss
from asrloss.models._predictor import StatelessPredictor
from asrloss.training._recogniser import Recogniser
from asrloss.training._update import Updater

AUDIO = "corpus/test/4/1/4-1-0000.flac"


def test_the_objective_is_the_loss_of_the_plain_joiner_plus_ctc():
    module = objective("criterion=tdt", "tdt={channels: 6, ctc_weight: 0.5, sigma: 0.1}").eval()
    scores, head = torch.randn(4, 10, 6 + 5, requires_grad=True), module.criterion
    segments = asrloss.Segments([3, 2, 1, 0], [1] * 4, [10, *LENGTHS[1:]], allow_truncate=1)
    loss, stats = module(scores, module.preparer()(TEXTS), segments, 0.0)

    options = {"reduction": "sum", "zero_infinity": True}
    plain = asrloss.TransducerLoss(durations=range(5), sigma=0.1, **options)
    own = scores.flip(0)[:, 1:]
    ctc = asrloss.CTCLoss(lexicon=LEXICON, batch_first=True, **options)
    expected = 0.5 * ctc(own[..., 6:].log_softmax(2), TEXTS, LENGTHS)
    for n, tokens in enumerate([[1, 2, 3, 3], [2, 3, 3], [1], []]):  # first variants, no silence
        history = head.predictor(torch.tensor([[0, *tokens]]))
        logits = head.layer(torch.tanh(own[n, : LENGTHS[n], None, :6] + history))
        expected = expected + plain(logits[None], [tokens])
    torch.testing.assert_close(loss, expected)
    inputs = [scores, *head.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs) for each in (loss, expected)))
    assert (stats.oov, stats.clipped, LEXICON.silence_prob) == (1, 1, 0.5)


def test_posteriors_count_each_token_once_and_each_frames_blank():
    head = objective("criterion=transducer", "transducer.channels=6").criterion
    counts = head.posteriors(torch.randn(9, 6), "a bee").sum(0)
    torch.testing.assert_close(counts, torch.tensor([9.0, 1, 1, 2, 0]))


def test_the_predictor_sees_only_its_context():
    predictor = StatelessPredictor(5, 0, 16, 2, 0.0)
    first, second = predictor(torch.tensor([[0, 1, 2, 3, 4], [0, 1, 4, 3, 4]]))
    assert (first != second).any(1).tolist() == [False, False, True, True, False]


def test_the_predictor_and_the_joiner_learn_as_the_model_does():
    recogniser = Recogniser(configure("criterion=transducer"), LEXICON, None)
    decayed, plain, own_rate = Updater(recogniser).optimizer.param_groups
    assert any(each is recogniser.transducer.layer.weight for each in decayed["params"])
    assert len(decayed["params"]) + len(plain["params"]) == len([*recogniser.parameters()])
    assert own_rate["params"] == []


def test_the_commands_work_on_the_runs():
    settings = "transducer={channels: 16, ctc_weight: 0.3}", "tdt.channels=16", "checkpoint.keep=2"
    train("criterion=transducer", *settings, "log.tensorboard=true", out="runs/transducer")
    results, metrics = train("criterion=tdt", *settings, "precision=bfloat16", out="runs/tdt")
    assert metrics[1]["objective"] < metrics[0]["objective"]
    assert 0 < metrics[0]["backward_nodes"] <= metrics[0]["forward_nodes"] <= metrics[0]["nodes"]

    def output(*arguments):
        result = command(*arguments)
        assert result.exit_code == 0, result.output
        return result.output

    output("decode", "runs/tdt", "--out=again")
    assert (
        Path("again/hypotheses.ctm").read_text() == Path("runs/tdt/test/hypotheses.ctm").read_text()
    )
    assert json.loads(Path("again/summary.json").read_text())["ter"] == results["ter"]
    output("decode", "runs/transducer", AUDIO, "--last=2", "--average", "--nbest=2", "--out=mean")
    assert len(Path("mean/nbest.jsonl").read_text().splitlines()) == 2

    Path("new.txt").write_text("NEW P EH N\nNEW N EH P\n")
    output(
        "align",
        "runs/transducer",
        AUDIO,
        "--text=NEW",
        "decode.lexicon=new.txt",
        "--plot",
        "--out=a",
    )
    assert Path("a/words.ctm").read_text().split()[4] == "NEW"
    assert Path("a/tokens.ctm").read_text().split()[4::6] == ["P", "EH", "N"]
    assert len([*Path("a/plots").iterdir()]) == 1
    assert "Aligned 3 utterances" in output("align", "runs/tdt", "--out=b")
    output("compare", "runs", "--out=c")
    assert len(Path("c/comparison.csv").read_text().splitlines()) == 3

    assert "need scores for each frame" in command("decode", "runs/tdt", "--frames").output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["criterion=mix", "mix.weights={ctc: 1, tdt: 1}"], "tdt.ctc_weight adds a CTC term"),
        (["criterion=minimum-risk", "minimum_risk.base=transducer"], "part of minimum-risk"),
        (["criterion=asrloss:TransducerLoss"], "needs a predictor and a joiner"),
        (["criterion=tdt", "tdt.durations=[0]"], "one must be above 0"),
    ],
)
def test_mistakes(overrides, message):
    assert message in refusal(*overrides)
