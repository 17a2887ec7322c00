"""What a run writes for TensorBoard."""

import io

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_runs import fresh_corpus, pristine, train  # noqa: F401


def test_tensorboard_gets_scalars_histograms_and_alignments():
    _, lines = train("criterion=asg", "log.tensorboard=true", "log.every=1")
    events = EventAccumulator("run/tensorboard", {"histograms": 0}).Reload()
    steps = [line["step"] for line in lines]
    assert [event.step for event in events.Scalars("step/lr")] == list(range(1, steps[-1] + 1))
    for tag, values in [
        ("train/objective", [line["objective"] for line in lines]),
        ("dev/ter", [line["dev"]["ter"] for line in lines]),
    ]:
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(values)
    for tag in ("parameters/model.output.weight", "gradients/objective.criterion.transitions"):
        assert [event.step for event in events.Histograms(tag)] == steps
    image = np.array(Image.open(io.BytesIO(events.Images("alignment")[-1].encoded_image_string)))
    # Each frame's probabilities sum to one, and so do its occupancies.
    sums = image[::4, ::4].sum(axis=0) / 255
    assert np.allclose(sums, 1, atol=0.07)
