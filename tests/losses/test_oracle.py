"""The two references agree with each other, with torch, and with cases worked out on paper."""

import json
import math
from dataclasses import replace

import numpy as np
import oracle
import pytest
import recursion
import torch
from criteria import Asg, Ctc, Mmi, exact_randn
from harness import Batch, assert_within, cases, expect
from locations import SAMPLES

LINES = [("a", [0], 1.0), ("a", [0, 1], 0.5), ("b", [1, 1], 0.25), ("b", [1], 1.0)]


@cases()
def test_the_recursion_equals_enumeration(case):
    case = case.with_words(LINES, silence=2, silence_prob=0.25)
    targets = ["a b", "", "b", [case.tokens[0]] * 2, "a a a a a a"]
    batch = Batch(exact_randn((5, 5, case.num_outputs), 0), targets, [5, 0, 4, 5, 2])
    listed, recursed = expect(case, batch, term=oracle.term), expect(case, batch)
    assert listed.loss[[0, 2, 3]].isfinite().all()
    for name, value in vars(listed).items():
        assert_within(getattr(recursed, name), value, 1e-12, what=name)


def test_enumeration_equals_torch_ctc():
    scores = exact_randn((5, 1, 4), 0)
    wanted = torch.nn.functional.ctc_loss(scores, torch.tensor([[2, 2, 1]]), [5], [3], 0, "none")
    assert_within(
        expect(Ctc(), Batch(scores, [[2, 2, 1]], [5]), term=oracle.term).loss, wanted, 1e-12
    )


@pytest.mark.parametrize(
    ("case", "target", "count"),
    [
        (Ctc(), [1, 1], 1),  # 1 0 1
        (Ctc(topology="modified"), [1, 1], 5),  # 0 1 1, 1 0 1, 1 1 0, and 1 1 1 twice
        (Ctc(topology="chain"), [1, 1], 2),  # 0 0 1, 0 1 0
        (Asg(), [1, 1], 1),
        (Asg(replabels=1), [1, 1], 2),
        (Asg(garbage=True), [1], 1),
    ],
)
def test_the_number_of_alignments_in_three_frames(case, target, count):
    wanted = oracle.wanted_labels(case.definition, target)
    weights = np.zeros(case.values().numel())
    found = oracle.term(case.definition, np.zeros((3, case.num_outputs)), weights, wanted)
    assert math.exp(found.total) == pytest.approx(count)
    assert recursion.term(
        case.definition, np.zeros((3, 9)), weights, wanted
    ).total == pytest.approx(found.total)


def test_replabels_restart_and_garbage_surrounds_them():
    definition = oracle.Transitions((0, 1), replabels=2, garbage=True)
    labels = definition.to_labels([1, 1, 1, 1, 1, 0])
    assert labels == (4, 3, 4, 1, 4, 3, 4, 0, 4, 2, 4)
    assert definition.to_tokens(labels) == [1, 1, 1, 1, 1, 0]


def test_the_definitions_give_the_values_of_k2_and_gtn():
    """So that a disagreement between the product and the oracle is the product's."""
    lines = [("AB", [0, 1], 1.0), ("BA", [1, 0], 1.0), ("BA", [1, 2], 1.0), ("C", [2], 1.0)]
    by_name = {
        "ctc-unnormalised": Ctc(4),
        "ctc-modified": Ctc(4, topology="modified"),
        "ctc-lexicon": Ctc(4).with_words(lines, silence=3),
        "lfmmi-tokens": Mmi(4),
        "lfmmi-lexicon-den-scale": Mmi(4, den_scale=0.8).with_words(lines, silence=3),
        "asg": Asg(4),
        "asg-replabels1": Asg(3, replabels=1),
        "asg-replabels2-garbage": Asg(3, replabels=2, garbage=True),
    }
    for entry in json.loads((SAMPLES / "losses.json").read_text()):
        case, weights = by_name[entry["name"]], np.ravel(entry["parameters"].get("transitions", []))
        definition = case.definition
        if "lm" in entry:
            arcs = np.array([line.split() for line in entry["lm"].splitlines()[:-1]], dtype=float)
            lm = oracle.Graph(tuple(map(tuple, arcs[:, :3].astype(int).tolist())))
            definition, weights = replace(definition, lm=lm), arcs[:, 3]
        scores = torch.tensor(entry["scores"], dtype=torch.float64)
        scores = (scores.log_softmax(2) if entry["log_softmax"] else scores).numpy()
        for n, (target, frames) in enumerate(zip(entry["targets"], entry["lengths"], strict=True)):
            inputs = (definition, scores[n, :frames], weights)
            loss = -recursion.term(
                *inputs, oracle.wanted_labels(definition, target, case.words)
            ).total
            loss += (case.den_scale or 0) * recursion.term(*inputs).total
            assert loss == pytest.approx(entry["expected"]["loss"][n], abs=1e-4), entry["name"]
