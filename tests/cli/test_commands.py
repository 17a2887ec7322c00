"""`asrloss demo`, then `asrloss decode` and `asrloss align` on the runs that it trained."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import kaldialign
import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from lhotse import Recording, SupervisionSegment
from locations import SAMPLES

from asrloss.evaluation import _experiment
from asrloss.evaluation._search import SavedSearch
from asrloss.training._recogniser import Recogniser
from asrloss_cli._main import main

STORED = SAMPLES / "stored"
FIXED = "decode.lm_weights=1", "decode.word_penalties=0"


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run(*arguments):
    """The output, the folder and the summary of a command that works."""
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    folder = Path(result.output.split()[-1])
    return result.output, folder, json.loads((folder / "summary.json").read_text())


def lines(path):
    return [line.split() for line in Path(path).read_text().splitlines()]


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    if finished := os.environ.get("ASRLOSS_TEST_DEMO"):  # CI has run the wheel's already.
        return Path(finished)
    folder = tmp_path_factory.mktemp("demo")
    result = invoke("demo", "--out", folder)
    assert result.exit_code == 0, result.output
    (folder / "output.txt").write_text(result.output)
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def spoken(demo):
    """The audio file and the words of a long test utterance that CTC gets right."""
    right = [
        each for each in records(demo / "ctc/test/utterances.jsonl") if not each["word_errors"]
    ]
    best = max(right, key=lambda each: each["words"])
    return next(demo.glob(f"corpus/test/*/1/{best['id']}.flac")), best["reference"]


@pytest.mark.parametrize("criterion", ["ctc", "asg", "lfmmi"])
def test_demo_recognises_held_out_voices(demo, criterion):
    output = (demo / "output.txt").read_text()
    results = json.loads((demo / criterion / "results.json").read_text())
    assert "synthetic" in output
    assert results["criterion"] == criterion
    assert results["test"]["tokens"] > 500
    assert results["ter"] <= 15
    assert results["wer"] <= 15
    row = rf"^{criterion} +{results['ter']:.2f}%.* {results['wer']:.2f}%"
    assert re.search(row, output, re.MULTILINE)

    said = {key: text for path in demo.glob("corpus/test/*/1/*.txt") for key, *text in lines(path)}
    heard = {key: text for key, *text in lines(demo / criterion / "test/hypotheses.txt")}
    counts = kaldialign.batch_error_rate(said.values(), [heard[key] for key in said])
    figures = results["decoding"]
    assert results["wer"] == pytest.approx(100 * counts["err_rate"])
    assert (figures["word_errors"], figures["words"]) == (counts["total"], counts["ref_len"])
    assert figures["wer_interval"][0] <= results["wer"] <= figures["wer_interval"][1]
    assert 15 < figures["perplexity"] < 60  # 24 words, drawn uniformly


def test_every_criterion_and_epoch_counts_token_errors_over_the_same_tokens(demo):
    shortest = {}
    for word, *phones in lines(demo / "corpus/lexicon.txt"):
        shortest[word] = min(len(phones), shortest.get(word, len(phones)))

    def tokens(split):
        said = [line[1:] for path in demo.glob(f"corpus/{split}/*/1/*.txt") for line in lines(path)]
        return sum(shortest[word] for words in said for word in words)

    for name in ("ctc", "asg", "lfmmi"):
        results = json.loads((demo / name / "results.json").read_text())
        assert results["test"]["tokens"] == results["decoding"]["tokens"] == tokens("test")
        epochs = records(demo / name / "metrics.jsonl")
        assert {epoch["dev"]["tokens"] for epoch in epochs} == {tokens("dev")}


@pytest.mark.parametrize("seconds", [0.1, 1000])
def test_decode_repeats_the_end_of_training_at_any_batch_size(demo, seconds):
    results = json.loads((demo / "asg/results.json").read_text())
    _, folder, summary = run("decode", demo / "asg", f"data.max_duration={seconds}")
    assert {key: summary[key] for key in results["decoding"]} == results["decoding"]
    assert summary["objective"] == pytest.approx(results["test"]["objective"], rel=1e-4)
    for name in ("hypotheses.txt", "errors.txt", "utterances.jsonl"):
        assert (folder / name).read_text() == (demo / "asg/test" / name).read_text()


def test_the_weights_are_the_best_on_dev(demo):
    dev = demo / "ctc", "data.test=dev", "decode.lm_weights=1", "decode.beam=50"
    alone = {p: run("decode", *dev, f"decode.word_penalties={p}")[2]["wer"] for p in (-20, 3, 20)}
    assert alone[3] < min(alone[-20], alone[20])
    chosen = run("decode", *dev, "data.test=test", "decode.word_penalties=[-20, 3, 20]")[2]
    assert (chosen["word_penalty"], chosen["dev_wer"]) == (3, alone[3])
    chosen = run("decode", *dev, "decode.word_penalties=[-20, 20, 19]", "data.dev=null")[2]
    assert (chosen["word_penalty"], chosen["dev_wer"]) == (19, None)


def test_naming_the_splits_again_renews_the_lm_and_the_weights(demo):
    kept = run("decode", demo / "ctc", "data.test=dev")[2]
    renewed = run("decode", demo / "ctc", "data.test=dev", "data.train=dev", "data.dev=null")[2]
    assert renewed["perplexity"] < kept["perplexity"]
    assert renewed["dev_wer"] is None is not kept["dev_wer"]


def test_a_run_decodes_audio_without_its_corpus(demo, spoken):
    audio, text = spoken
    shutil.copytree(demo / "ctc", "lr=0.1")
    shutil.copy(audio, "my file.flac")
    output, folder, summary = run("decode", "lr=0.1", "my file.flac", "corpus=gone")
    assert output.splitlines()[0] == f"my%20file {text}"
    assert summary["lm_order"] == 2
    assert "wer" not in summary
    assert [line[4] for line in lines(folder / "hypotheses.ctm")] == text.split()


def test_nbest_rank_frames_and_posteriors(demo, spoken):
    audio, text = spoken
    options = "--nbest=3", "--rank=2", "--frames", "--posteriors", "decode.beam=60", *FIXED
    _, folder, _ = run("decode", demo / "ctc", audio, *options)
    nbest = records(folder / "nbest.jsonl")
    assert [each["rank"] for each in nbest] == [1, 2, 3]
    assert nbest[0]["score"] >= nbest[1]["score"] >= nbest[2]["score"]
    assert nbest[0]["text"] == text != nbest[1]["text"]
    assert lines(folder / "hypotheses.txt") == [[audio.stem, *nbest[1]["text"].split()]]

    posteriors = np.load(folder / "posteriors.npz")[audio.stem]
    columns = (folder / "columns.txt").read_text().split()
    assert np.exp(posteriors).sum(1) == pytest.approx(1, abs=1e-5)
    assert len(posteriors) * 0.03 == pytest.approx(soundfile.info(audio).duration, abs=0.04)
    [[_, *frames]] = lines(folder / "frames.txt")
    assert frames == [columns[column] for column in posteriors.argmax(1)]
    assert columns[0] == "<blank>" in frames

    output, _, summary = run("decode", demo / "ctc", audio, "--rank=50", "decode.beam=3", *FIXED)
    assert summary["short_of_rank"] == [audio.stem]
    assert "Fewer hypotheses than the rank" in output


def test_an_ensemble_averages_probabilities(demo, spoken):
    def probabilities(*names):
        runs = [demo / name for name in names]
        folder = run("decode", *runs, spoken[0], "--posteriors", *FIXED)[1]
        return np.exp(np.load(folder / "posteriors.npz")[spoken[0].stem])

    expected = (probabilities("ctc") + probabilities("lfmmi")) / 2
    assert probabilities("ctc", "lfmmi/checkpoint.pt") == pytest.approx(expected, abs=1e-6)


def test_averaging_the_last_epochs(demo, spoken):
    shutil.copytree(demo / "asg", "run")
    checkpoint = torch.load("run/checkpoint.pt", weights_only=True)
    for epoch, factor in ((8, 100), (9, 0.9), (10, 1.3)):
        scaled = {
            part: {name: factor * value for name, value in checkpoint[part].items()}
            for part in ("model", "criterion")
        }
        torch.save({**checkpoint, **scaled}, f"run/epoch-{epoch}.pt")
    first, folder, _ = run("decode", "run", spoken[0], "--last=2", "--average", *FIXED)
    mean = torch.load(folder / "checkpoint.pt", weights_only=True)
    for part in ("model", "criterion"):
        for name, value in checkpoint[part].items():
            torch.testing.assert_close(mean[part][name], 1.1 * value)
    again = run("decode", folder, spoken[0], "corpus=gone")[0]
    assert again.splitlines()[:2] == first.splitlines()[:2]


def test_another_lexicon_lm_and_corpus(demo, spoken):
    audio, text = spoken
    old = text.split()[0]
    Path("new.txt").write_text((demo / "corpus/lexicon.txt").read_text().replace(old, "NEW"))
    words = {line[0] for line in lines("new.txt")} | {"<s>", "</s>"}
    unigrams = "".join(f"-1 {word}\n" for word in sorted(words))
    Path("lm.arpa").write_text(f"\\data\\\nngram 1={len(words)}\n\\1-grams:\n{unigrams}\\end\\\n")
    Path("other/test").mkdir(parents=True)
    for key in "ab":
        shutil.copy(audio, f"other/test/{key}.flac")
    new = text.replace(old, "NEW")
    Path("other/test/x.trans.txt").write_text(f"a {new}\nb {text}\n")

    settings = "corpus=other", "cache=cache", "decode.lexicon=new.txt", "decode.lm=lm.arpa"
    output, folder, summary = run("decode", demo / "ctc", *settings, *FIXED)
    assert lines(folder / "hypotheses.txt") == [[key, *new.split()] for key in "ab"]
    assert summary["substitutions"] == summary["words_not_in_lm"] == text.split().count(old)
    assert summary["perplexity"] == pytest.approx(10)
    assert summary["unspelled"] == ["a"]
    assert "Words that the lexicon lacks" in output

    output, folder, summary = run("align", demo / "ctc", *settings)
    assert [line[4] for line in lines(folder / "words.ctm")] == new.split()
    assert (summary["aligned"], list(summary["failed"])) == (1, ["b"])
    assert f"b: the word '{old}' is not in the lexicon" in output


@pytest.mark.parametrize("criterion", ["ctc", "asg", "lfmmi"])
def test_align_gives_each_word_in_order_within_its_audio(demo, criterion):
    _, folder, summary = run("align", demo / criterion, "data.test=dev")
    said = [line for path in demo.glob("corpus/dev/*/1/*.txt") for line in lines(path)]
    assert (summary["aligned"], summary["failed"]) == (len(said), {})
    for key, *words in said:
        ctm = [line for line in lines(folder / "words.ctm") if line[0] == key]
        assert [line[4] for line in ctm] == words
        times = [t for _, _, at, span, *_ in ctm for t in (float(at), float(at) + float(span))]
        duration = soundfile.info(next(demo.glob(f"corpus/dev/*/1/{key}.flac"))).duration
        assert all(a <= b + 1e-3 for a, b in itertools.pairwise([0, *times, duration]))
        grid = (folder / f"textgrids/{key}.TextGrid").read_text().split('"tokens"')[0]
        assert re.findall(r'text = "(.+)"', grid) == words


@pytest.mark.parametrize("layout", ["kaldi", "one cut"])
def test_times_count_from_the_start_of_the_recording(demo, spoken, layout):
    audio, text = spoken
    samples, rate = soundfile.read(audio)
    seconds = len(samples) / rate
    soundfile.write("twice.wav", np.concatenate([samples, np.zeros(rate), samples]), rate)
    Path("calls/test").mkdir(parents=True)
    files = {
        "wav.scp": f"../call {Path('twice.wav').resolve()}\n",
        "segments": f"a ../call 0 {seconds}\nb ../call {seconds + 1} {2 * seconds + 1}\n",
        "text": f"a {text}\nb {text}\n",
    }
    if layout == "one cut":
        cut = Recording.from_file(Path("twice.wav").resolve(), "../call").to_cut()
        cut.supervisions = [
            SupervisionSegment(key, "../call", start, seconds, text=text)
            for key, start in (("a", 0), ("b", seconds + 1))
        ]
        files = {"cuts.jsonl": json.dumps(cut.to_dict())}
    for name, contents in files.items():
        Path("calls/test", name).write_text(contents)
    folder = run("align", demo / "asg", "corpus=calls", "cache=cache")[1]
    first, second = np.reshape([float(line[2]) for line in lines(folder / "words.ctm")], (2, -1))
    # Within one cut, the second copy lies differently on the frames.
    assert second - first == pytest.approx(seconds + 1, abs=2e-3 if layout == "kaldi" else 0.1)
    assert [path.name for path in (folder / "textgrids").iterdir()] == ["%2E.%2Fcall.TextGrid"]


def test_align_audio_with_a_transcript_beside_it_and_plot(demo, spoken):
    audio, text = spoken
    shutil.copy(audio, r"$\x$.flac")
    Path(r"$\x$.lab").write_text(text.replace(" ", "\r\n"), encoding="utf-16")
    beside = run("align", demo / "ctc", r"$\x$.flac", "--plot")[1]
    given = run("align", demo / "ctc", r"$\x$.flac", "--text", text)[1]
    assert lines(beside / "tokens.ctm") == lines(given / "tokens.ctm") != []
    [plot] = (beside / "plots").iterdir()
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_checkpoint_of_the_first_release_decodes_and_aligns():
    soundfile.write("a.wav", np.random.default_rng(0).normal(0, 0.1, 16000), 16000)
    checkpoint = STORED / "checkpoint-1.pt"
    output, _, summary = run("decode", checkpoint, "a.wav", "corpus=gone")
    assert "Decoding with no LM" in output
    assert (summary["utterances"], summary["no_path"]) == (1, [])
    folder = run("align", checkpoint, "a.wav", "--text", "a bee")[1]
    assert [line[4] for line in lines(folder / "words.ctm")] == ["a", "bee"]


def test_a_plugin_that_cannot_be_searched_still_gets_its_token_errors(demo, monkeypatch):
    class Foreign(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.forward, self.decode = inner.forward, inner.decode

    recogniser = Recogniser.load(demo / "ctc/checkpoint.pt")
    recogniser.objective.criterion = Foreign(recogniser.objective.criterion)
    monkeypatch.setattr(_experiment, "new_recogniser", lambda *_: recogniser)
    monkeypatch.setattr(_experiment, "fit", lambda *_: {"dev": None})
    output = invoke("train", demo / "ctc/config.yaml", "out=run", "data.test=dev").output
    results = json.loads(Path("run/results.json").read_text())
    expected = json.loads((demo / "ctc/results.json").read_text())["dev"]["ter"]
    assert (results["wer"], results["decoding"], results["ter"]) == (None, None, expected)
    assert "built on one of asrloss" in output


@pytest.mark.parametrize(("version", "unknown"), [(1, "inf"), (2, 3)])
def test_a_stored_search_opens(version, unknown):
    saved = SavedSearch.load(STORED / f"search-{version}.pt")
    assert (saved.weights, saved.dev_wer, saved.settings.lm_order) == (
        (0.5, -1.0, float(unknown)),
        12.5,
        2,
    )
    assert saved.settings.unknown_penalty == [unknown]
    assert saved.lm.score("a bee") == pytest.approx(-1.972601)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("align ctc asg", r"only \S*ctc\S* has '<blank>'; only \S*asg\S* has '<repeat1>'"),
        ("decode nowhere", "no run, checkpoint or audio file 'nowhere'"),
        ("decode a.flac", "name a run"),
        ("decode corpus", "corpus holds no checkpoint"),
        ("decode bad.pt", "bad.pt is not a checkpoint"),
        ("decode ctc bad.wav", "bad.wav: it cannot be read as audio"),
        ("decode ctc --last=2", "checkpoint.keep=2"),
        ("decode ctc --out=asg", "asg is not empty"),
        ("decode ctc out=x", "--out"),
        ("decode ctc decode.lm_wieghts=1", "did you mean 'decode.lm_weights'"),
        ("decode ctc decode.lm=nowhere.arpa", "nowhere.arpa"),
        ("align ctc a.flac", "write it in a.txt"),
        ("align ctc --text=PEN", "one audio file"),
        ("align ctc a.flac --text=XYZZY", "a: the word 'XYZZY' is not in the lexicon"),
    ],
)
def test_a_mistake_gets_a_short_message(demo, spoken, command, message):
    for name in ("ctc", "asg", "corpus"):
        Path(name).symlink_to(demo / name)
    shutil.copy(spoken[0], "a.flac")
    for name in ("bad.pt", "bad.wav"):
        Path(name).write_text("text")
    result = invoke(*command.split())
    assert result.exit_code == 1
    assert re.fullmatch(rf"Error: .*{message}.*\n", result.output)
