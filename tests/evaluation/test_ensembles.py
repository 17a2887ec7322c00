"""Models that vote on their hypotheses."""

import json
from pathlib import Path

import pytest
import torch
from training_runs import command, fresh_corpus, pristine, train  # noqa: F401

import asrloss
from asrloss.decoding._ensemble import DEPTH, Ballot, choose_weights, vote


def decode(*arguments):
    result = command("decode", *arguments, "data.test=dev")
    assert result.exit_code == 0, result.output
    folder = Path(result.output.split()[-1])
    return json.loads((folder / "summary.json").read_text()), folder


def test_a_longer_list_does_not_change_the_winner():
    first = [(str(rank), -float(rank)) for rank in range(3 * DEPTH)]
    second = [(str(2 * DEPTH), 0.0), ("0", -18.0)]
    for depth in (DEPTH, 3 * DEPTH):
        ballots = [Ballot.of(first[:depth], 20), Ballot.of(second, 20)]
        assert vote(ballots, [0.5, 0.5])[:2] == [(str(2 * DEPTH), -7.5), ("0", -9.0)]
    assert [text for text, _ in vote(ballots, [1, 0])] == [text for text, _ in first]


def test_a_member_with_no_path_has_no_say():
    ballots = [Ballot.of([], 20), Ballot.of([("a", 4.0), ("b", 2.0)], 20)]
    assert vote(ballots, [0.5, 0.5]) == [("a", 2.0), ("b", 1.0)]
    assert vote(ballots, [1, 0]) == []


def test_the_weights_fall_back_to_one_member_and_are_equal_in_a_tie():
    assert choose_weights(3, lambda weights: weights[2] < 1) == [0, 0, 1]
    assert choose_weights(4, lambda weights: 7) == [0.25] * 4


def test_a_member_that_is_sure_and_wrong_gets_no_share():
    train("data.train=dev", "epochs=50", "optimizer.lr=2e-2", "augment.frequency_masks=0")
    wrong = torch.load("run/checkpoint.pt", weights_only=True)
    for name in ("output.weight", "output.bias"):
        wrong["model"][name] = 1000 * wrong["model"][name].roll(1, 0)
    torch.save(wrong, "wrong.pt")
    wide = "decode.beam=1e6"
    (alone, its), (both, theirs) = decode("run", wide), decode("wrong.pt", "run", wide)
    assert both["shares"] == [0, 1]
    assert both["dev_wer"] == both["wer"] == alone["wer"]
    assert (both["ter"], both["objective"]) == (alone["ter"], alone["objective"])
    assert (theirs / "hypotheses.ctm").read_text() == (its / "hypotheses.ctm").read_text()


def test_criteria_with_different_classes_vote_but_have_no_mean():
    runs = "ctc", "asg", "tdt"
    for run in runs:
        train(f"criterion={run}", "epochs=1", "tdt.channels=8", out=run)
    summary = decode(*runs)[0]
    assert summary["wer"] == summary["dev_wer"] <= min(decode(run)[0]["wer"] for run in runs)
    assert "but the tokens of" in command("align", *runs[:2]).output
    assert "is a transducer" in command("decode", *runs, "--posteriors").output

    audio = min(Path("corpus/test").rglob("*.flac"))
    ensemble = asrloss.load(runs, "data.dev=null")
    word = "MACHINE"
    assert word not in ensemble.transcribe(audio).text.split()
    ensemble.decoder.hotwords = {word: 50}
    assert all(each.hotwords == {word: 50} for each in ensemble.decoder.members)
    assert word in ensemble.transcribe(audio).text.split()
    with pytest.raises(ValueError, match="align takes the mean"):
        ensemble.align(audio, word)
