"""The config key `device`."""

import pytest
import torch
from training_runs import fresh_corpus, pristine, refusal, train  # noqa: F401


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_device_without_a_gpu():
    assert "finds no GPU" in refusal("device=cuda")
    assert train("device=auto", "epochs=1")[0]["device"] == "cpu"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_training_on_a_gpu_follows_the_cpu(precision):
    options = "criterion=asg", "model.type=tdnn-lstm", "log.tensorboard=true"
    on_cpu, _ = train(*options, out="cpu")
    on_gpu, _ = train(*options, "device=cuda", f"precision={precision}", "data.workers=1")
    assert on_gpu["device"] == "cuda"
    assert on_gpu["test"]["objective"] == pytest.approx(on_cpu["test"]["objective"], rel=0.1)
