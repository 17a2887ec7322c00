"""A corpus of seven utterances, with its cache in the same parent folder."""

import numpy as np
import pytest

from asrloss.data._splits import prepare_data, read_splits
from asrloss.data._synthesis import synthesise_corpus
from asrloss.training._config_file import load_config


@pytest.fixture(name="corpus")
def small_corpus(tmp_path):
    synthesise_corpus(tmp_path / "mon corpus é", {"train": (2, 3), "test": (1, 1)})
    return tmp_path / "mon corpus é"


def prepare(corpus, *overrides):
    base = [f"corpus={corpus}", f"cache={corpus.parent / 'cache'}", "data.dev=null"]
    config = load_config("demo", [*base, *overrides])
    return config, prepare_data(config, read_splits(config))


def audio(corpus):
    return corpus / "train/1/1/1-1-0000.flac"


def noise(*shape):
    return np.random.default_rng(0).uniform(-0.5, 0.5, shape)
