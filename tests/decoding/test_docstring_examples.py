"""The examples in the docstrings of what the evaluation uses, and `asrloss` does not export."""

import doctest

import pytest

import asrloss
from asrloss.decoding import _ensemble, _error_rate
from asrloss.lm._ngram import perplexity

OWNERS = [_ensemble, _error_rate, perplexity, asrloss.BeamDecoder.__call__]


@pytest.mark.parametrize("owner", OWNERS, ids=lambda owner: owner.__name__)
def test_the_examples_run(owner):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(owner, extraglobs={"asrloss": asrloss}):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0
