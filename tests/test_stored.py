"""What earlier releases stored still opens, whole. Add samples; never write these again."""

import pytest
import torch
from locations import SAMPLES

from asrloss import Fsa
from asrloss.training._recogniser import Recogniser

STORED = SAMPLES / "stored"


@pytest.fixture(scope="module")
def objects():
    return torch.load(STORED / "objects-1.pt", weights_only=False)


@pytest.mark.parametrize("name", ["ctc", "asg", "bigram", "ngram", "fsa"])
def test_criteria_with_their_lexicons_segments_and_prepared_targets(objects, name):
    criterion = objects["criteria"][name]
    scores = objects["scores"][..., : criterion.num_outputs]
    for targets in (objects["texts"], objects["prepared"][name]):
        loss = criterion(scores, targets, objects["segments"])
        assert loss.item() == pytest.approx(objects["losses"][name], rel=1e-5)


def test_the_other_criteria_and_the_layer():
    stored = torch.load(STORED / "more-criteria-1.pt", weights_only=False)
    assert len(stored["criteria"]) == 6
    for criterion, prepared, wanted in stored["criteria"]:
        scores = stored["scores"][..., : criterion.num_outputs]
        for targets in (stored["texts"], prepared):
            assert criterion(scores, targets).item() == pytest.approx(wanted, rel=1e-5)
    torch.testing.assert_close(stored["layer"](stored["scores"]), stored["outputs"])


def test_graphs(objects):
    for graph in (objects["graph"], Fsa.from_dict(objects["graph_dict"])):
        assert graph.to_str() == objects["graph_text"]
        assert graph.labels_sym[2] == "y"
    loss = objects["graph_loss"](objects["scores"][:3, :, :3], [[1, 2, 2]])
    assert loss.item() == pytest.approx(objects["graph_loss_value"], rel=1e-5)


def test_a_checkpoint():
    recogniser = Recogniser.load(STORED / "checkpoint-1.pt")
    supervisions = {"sequence_idx": [0], "start_frame": [0], "num_frames": torch.tensor([40])}
    inputs = torch.linspace(-1, 1, 400).reshape(1, 40, 10)
    scores, segments = recogniser({"inputs": inputs, "supervisions": supervisions})
    loss = recogniser.objective.criterion(scores, ["a bee"], segments)
    assert loss.item() == pytest.approx(0.398719, rel=1e-4)
