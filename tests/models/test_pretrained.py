"""`model.type=hf:NAME`, on tiny random models."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from locations import SAMPLES
from tiny_encoders import TOKENS, publish
from training_runs import (  # noqa: F401
    command,
    configure,
    fresh_corpus,
    pristine,
    refusal,
    train,
    weights,
)

import asrloss
from asrloss import Lexicon
from asrloss.models import _pretrained
from asrloss.models._config import ModelConfig
from asrloss.models._pretrained import FrozenEncoder, Pretrained, read_pretrained
from asrloss.training._recogniser import Recogniser
from asrloss.training._run import new_recogniser
from asrloss.training._trainer import Trainer

HF = "model.type=hf:hub", "epochs=1"
FAMILIES = {
    "group norm": ("Wav2Vec2", {}, 2),
    "layer norm": ("Wav2Vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True}, 2),
    "adapter": ("Wav2Vec2", {"add_adapter": True, "num_adapter_layers": 1}, 4),
    "short stride": ("Wav2Vec2", {"conv_stride": [5, 2, 2, 2, 2, 1, 1]}, 0.5),
    "hubert": ("Hubert", {}, 2),
    "hubert with batch norm": ("Hubert", {"conv_pos_batch_norm": True}, 2),
    "wavlm": ("WavLM", {}, 2),
    "w2v-bert": ("Wav2Vec2Bert", {}, 2),
    "w2v-bert with an adapter": ("Wav2Vec2Bert", {"add_adapter": True}, 4),
    "conformer": ("Wav2Vec2Conformer", {"max_source_positions": 50}, 2),
    "data2vec": ("Data2VecAudio", {}, 2),
}


def build(**settings):
    config = ModelConfig(type="hf:hub", **settings)
    return Pretrained(read_pretrained(config), 5, config)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_padded_batch_gives_what_transformers_gives_for_each_utterance(name):
    family, settings, subsampling = FAMILIES[name]
    theirs, extractor = publish(family=family, kind="Model", **settings)
    model = build().eval()
    audio = [np.random.default_rng(n).normal(0.1, 0.2, n).astype("f") for n in (8080, 5200, 880)]
    inputs = [torch.from_numpy(model.extractor.extract(each[None])) for each in audio]
    padded = torch.nn.utils.rnn.pad_sequence(inputs, True, padding_value=3.0)
    lengths = torch.tensor([len(each) for each in inputs])
    scores, frames = model(padded, lengths)
    assert model.subsampling == subsampling
    for samples, row, length in zip(audio, scores, frames, strict=True):
        given = extractor(
            samples, sampling_rate=16000, return_tensors="pt", pad_to_multiple_of=None
        )
        expected = model.output(theirs(**given).last_hidden_state[0])
        torch.testing.assert_close(row[:length], expected, atol=2e-5, rtol=1e-4)
        assert length * subsampling / 100 == pytest.approx(len(samples) / 16000, abs=0.04)
    # The last utterance is shorter than one of the encoder's own masks.
    model.train()(padded, lengths)[0].sum().backward()
    assert model(padded[2:], lengths[2:])[1].tolist() == [frames[2]]


@pytest.mark.parametrize("name", ["layer norm", "adapter", "w2v-bert with an adapter"])
def test_long_audio_is_heard_in_windows_with_the_frames_of_one_call(name, monkeypatch):
    monkeypatch.setattr(_pretrained, "WINDOW", 1.2)
    monkeypatch.setattr(_pretrained, "CONTEXT", 0.28)
    family, settings, _ = FAMILIES[name]
    theirs, _ = publish(family=family, kind="Model", **settings | {"feat_extract_norm": "layer"})
    model, heard = build(freeze="all").eval(), []
    for module in (theirs, model.encoder):  # With no attention, a frame hears only what is near.
        for key, weight in module.named_parameters():
            if re.search(r"(out_proj|linear_out|pointwise_conv2)\.weight", key):
                weight.data.zero_()
    model.encoder.register_forward_pre_hook(lambda _, given: heard.append(given[0].shape[1]))
    rng, ends = np.random.default_rng(0), (52345, 29441, 29440, 19201, 19200, 4000)
    audio = [rng.normal(0, 0.2, (1, n)).astype("f") for n in ends]
    inputs = [torch.from_numpy(model.extractor.extract(each)) for each in audio]
    lengths = torch.tensor([len(each) for each in inputs])
    scores, frames = model(torch.nn.utils.rnn.pad_sequence(inputs, True), lengths)
    for samples, given, row, length in zip(audio, inputs, scores, frames, strict=True):
        expected = theirs(given.squeeze(1)[None]).last_hidden_state[0].detach()
        torch.testing.assert_close(row[:length], model.output(expected), atol=1e-4, rtol=1e-4)
        stored = torch.from_numpy(FrozenEncoder(model).extract(samples))
        torch.testing.assert_close(stored, expected, atol=1e-4, rtol=1e-4)
    assert max(heard) * model.extractor.frame_shift == pytest.approx(1.2)


@pytest.mark.parametrize(
    ("freeze", "is_stable", "learning"),
    [
        (None, False, "feature_extractor feature_projection pos_conv_embed layer_norm 0 1"),
        (0, False, "feature_projection pos_conv_embed layer_norm 0 1"),
        (1, False, "1"),
        (1, True, "1 layer_norm"),
        ("all", True, ""),
    ],
)
def test_what_is_frozen(freeze, is_stable, learning):
    publish(do_stable_layer_norm=is_stable, mask_time_prob=0.0)
    model = build(freeze=freeze)
    names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    parts = {name.replace("encoder.", "").removeprefix("layers.").split(".")[0] for name in names}
    assert parts == {"output", *learning.split()}
    assert model.train().encoder.training == (freeze != "all")


@pytest.mark.parametrize(
    ("family", "criterion"), [("Wav2Vec2", "lfmmi"), ("Wav2Vec2Bert", "transducer")]
)
def test_a_run_fine_tunes_gently_and_opens_without_the_published_model(family, criterion):
    theirs, _ = publish(family=family, layerdrop=0.0)
    results, [line] = train(*HF, f"criterion={criterion}", "model.freeze=1")
    shutil.rmtree("hub")
    before = theirs.base_model.state_dict()
    after = Recogniser.load(Path("run/checkpoint.pt")).model.encoder.state_dict()
    moves = {key: (after[key] - before[key]).abs().max() for key in before}
    assert {key.split(".")[2] for key, move in moves.items() if move} == {"1"}
    assert max(moves.values()) < 2 * 5e-5 * line["step"]
    assert command("decode", "run", "--out=out").exit_code == 0
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["objective"] == pytest.approx(results["test"]["objective"], rel=1e-5)
    assert command("align", "run", "--plot", "data.test=dev", "--out=aligned").exit_code == 0


@pytest.mark.parametrize("freeze", ["1", "all"])
def test_leaving_the_output_layer_to_ctc_changes_no_weight(freeze, monkeypatch):
    publish()
    train(*HF, f"model.freeze={freeze}", out="plain")
    monkeypatch.setattr("asrloss.training._criteria.MANY_OUTPUTS", 2)
    with mock.patch("asrloss.models._output.Projected", wraps=asrloss.Projected) as made:
        train(*HF, f"model.freeze={freeze}")
    assert made.called
    torch.testing.assert_close(weights("run"), weights("plain"), atol=1e-4, rtol=0)


def test_a_frozen_encoder_runs_once_for_all_criteria(monkeypatch):
    publish()
    calls, encode = [], Pretrained.encode
    monkeypatch.setattr(Pretrained, "encode", lambda *a: calls.append(1) or encode(*a))
    frozen = *HF, "model.freeze=all"
    for criterion in ("ctc", "asg"):
        results, _ = train(*frozen, f"criterion={criterion}", out=criterion)
    assert len(calls) == 8 + 2 + 3
    live, _ = train(*frozen, "criterion=asg", "data.store_features=false")
    assert live["test"]["frames"] == results["test"]["frames"]
    torch.testing.assert_close(weights("run"), weights("asg"), atol=1e-4, rtol=0)


def test_stored_outputs_are_named_after_the_weights():
    publish()
    model = build(freeze="all")
    settings = FrozenEncoder(model).settings
    assert settings == FrozenEncoder(build(freeze="all")).settings
    model.encoder.feature_projection.projection.bias[0] += 1e-3
    assert settings != FrozenEncoder(model).settings


def test_a_resumed_or_derived_run_takes_its_encoder_from_the_checkpoint():
    publish()
    train(*HF, out="tuned")
    shutil.rmtree("hub")
    assert "/hub, not hf:" in refusal("model.type=hf:corpus", "init=tuned")
    derived = *HF, "model.freeze=all", "init=tuned"
    first, _ = train(*derived)
    shutil.rmtree("tuned")
    Path("run/results.json").unlink()
    assert train(*derived, "resume=true")[0]["test"] == first["test"]


def test_fine_tuning_learns_and_resumes_to_the_same_weights(monkeypatch):
    publish()
    rates = "optimizer.lr=1e-9", "optimizer.pretrained_lr=3e-2"  # Only the encoder learns.
    options = *HF, *rates, "epochs=2", "data.max_duration=0.1", "resume=true"
    tuned, _ = train(*options, out="whole")
    untuned, _ = train(*options, "epochs=1", "model.freeze=all", out="frozen")
    assert tuned["train"]["objective"] < 0.9 * untuned["train"]["objective"]
    epochs = iter([Trainer.run_epoch])
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Trainer, "run_epoch", lambda *arguments: next(epochs)(*arguments))
        train(*options)
    assert Path("run/last.pt").exists()
    train(*options)
    assert torch.equal(weights("run"), weights("whole"))


def test_characters_start_from_the_published_output_layer():
    theirs, _ = publish()
    config = configure(*HF, "units.type=characters")
    layer = new_recogniser(config, Lexicon.from_characters("bé"), []).model.output
    rows = [TOKENS.index(token) for token in ("<pad>", "|", "B")]
    assert torch.equal(layer.weight[:3], theirs.lm_head.weight[rows])
    assert torch.equal(layer.bias[:3], theirs.lm_head.bias[rows])


def test_a_frozen_batch_norm_keeps_its_statistics():
    publish(family="Wav2Vec2Conformer", max_source_positions=50, layerdrop=0.0)
    model = build(freeze=1).train()
    model(torch.randn(1, 8000, 1), torch.tensor([8000]))
    norms = [layer.conv_module.batch_norm for layer in model.encoder.encoder.layers]
    assert [norm.num_batches_tracked for norm in norms] == [0, 1]


def test_a_stored_checkpoint_opens():
    recogniser = asrloss.load(SAMPLES / "stored/checkpoint-4.pt")
    features = recogniser.features(np.sin(np.arange(4000) ** 1.5 / 100), 16000)
    scores, _ = recogniser.model(features[None], torch.tensor([4000]))
    assert scores[0, 5].tolist() == pytest.approx([-0.0261, 0.443, 0.9734, 0.3102], abs=1e-4)


def test_an_older_checkpoint_names_a_class_in_a_module_hf():
    checkpoint = torch.load(SAMPLES / "stored/checkpoint-2.pt", weights_only=True)
    checkpoint["config"]["model"]["type"] = "hf:Net"
    torch.save(checkpoint, "older.pt")
    with pytest.raises(ValueError, match=r"add model\.type=hf\.Net to the command"):
        asrloss.load("older.pt")


def test_a_config_cannot_name_code_to_run():
    publish()
    Path("hub/theirs.py").write_text("open('ran', 'w')")
    code = {"auto_map": {"AutoModel": "theirs.Model", "AutoConfig": "theirs.Config"}}
    code |= dict.fromkeys(["attn_implementation", "_attn_implementation"], "not/a-kernel")
    config = json.loads(Path("hub/config.json").read_text())
    Path("hub/config.json").write_text(json.dumps(config | code))
    train(*HF)
    checkpoint = torch.load("run/checkpoint.pt", weights_only=True)
    checkpoint["pretrained"]["config"] |= code
    torch.save(checkpoint, "other.pt")
    assert Recogniser.load(Path("other.pt")).model.encoder.config._attn_implementation == "sdpa"
    Path("hub/config.json").write_text(json.dumps(config | code | {"model_type": "theirs"}))
    assert "its type is theirs; asrloss reads wav2vec2, hubert" in refusal(*HF)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.freeze=3", "the encoder has 2 layers"),
        ("model.options.num_hidden_layers=3", "no weights for wav2vec2.encoder.layers.2"),
        ("model.options.layers=1", "no 'layers' for model.options"),
        ("model.type=hf:corpus", "no config.json"),
    ],
)
def test_a_mistake_is_named(setting, message):
    publish()
    assert message in refusal(*HF, setting)
    assert "model.freeze is for" in refusal("model.freeze=all")
