"""Agreement with values computed by k2 and GTN; see data/README.md."""

import gzip
import json
from functools import cache

import pytest
import torch
from harness import both_dtypes
from locations import SAMPLES
from shared_data import FORMATS, needs_samples

import asrloss

DATA = SAMPLES
LOSSES = [e for path in sorted(DATA.glob("losses*.json")) for e in json.loads(path.read_text())]
WSJ = json.loads((DATA / "wsj.json").read_text())


def assert_close(found, wanted):
    torch.testing.assert_close(found, found.new_tensor(wanted), rtol=0, atol=1e-4)


@both_dtypes
@pytest.mark.parametrize("entry", LOSSES, ids=lambda entry: entry["name"])
def test_losses(backend, entry, dtype, tmp_path):
    options = dict(entry["init"], reduction="none", batch_first=True)
    if entry["loss"] == "ASGLoss":  # GTN's has no replabel unless it is asked for.
        options.setdefault("num_replabels", 0)
    if "lm" in entry:
        options["lm"] = asrloss.Fsa.from_str(entry["lm"])
    if "lexicon" in entry:
        path = tmp_path / "lexicon.txt"
        path.write_text(entry["lexicon"]["text"])
        options["lexicon"] = asrloss.Lexicon.from_file(path, silence=entry["lexicon"]["silence"])
    criterion = getattr(asrloss, entry["loss"])(**options).to(backend.device, dtype)
    with torch.no_grad():
        for name, values in entry["parameters"].items():
            criterion.get_parameter(name).copy_(torch.tensor(values))

    leaf = torch.tensor(entry["scores"], dtype=dtype, device=backend.device, requires_grad=True)
    scores = leaf.log_softmax(2) if entry["log_softmax"] else leaf
    loss = criterion(scores, entry["targets"], entry["lengths"])
    loss.sum().backward()

    expected = entry["expected"]
    assert_close(loss, expected["loss"])
    assert_close(leaf.grad, expected["grad"])
    for name, grad in expected["parameter_grads"].items():
        assert_close(criterion.get_parameter(name).grad, grad)
    if "decoded" in expected:
        assert criterion.decode(scores, entry["lengths"]) == expected["decoded"]


@both_dtypes
@pytest.mark.parametrize("entry", json.loads((DATA / "conv_transduce.json").read_text()))
def test_conv_transduce(backend, entry, dtype):
    leaf = torch.tensor(entry["input"], dtype=dtype, device=backend.device, requires_grad=True)
    outputs = asrloss.ConvTransduce1d(**entry["init"])(leaf)
    outputs.backward(outputs.new_tensor(entry["upstream"]))
    assert_close(outputs, entry["expected"]["output"])
    assert_close(leaf.grad, entry["expected"]["grad"])


@cache
def _graph(name):
    path = FORMATS / "fst" / name
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return asrloss.Fsa.from_openfst(data.decode(), acceptor=False)


@needs_samples
@both_dtypes
@pytest.mark.parametrize("semiring", ["log", "tropical"])
@pytest.mark.parametrize("entry", WSJ, ids=lambda entry: f"{entry['graph']}-{entry['amplitude']}")
def test_wsj(backend, entry, semiring, dtype):
    graph = _graph(entry["graph"])
    t, c = torch.arange(entry["frames"]).double()[:, None], torch.arange(85).double()
    scores = (entry["amplitude"] * torch.sin(0.7 * t + 1.3 * c + 0.11 * t * c)).float()
    scores = scores[:, None].to(backend.device, dtype).requires_grad_()
    total = asrloss.graph_score(graph, scores, semiring=semiring)
    assert total.item() == pytest.approx(entry[semiring], rel=1e-5)
    # Every path reads each frame once.
    total.backward()
    assert_close(scores.grad.sum((1, 2)), [1.0] * entry["frames"])
