"""With its default settings, a criterion that is fitted to a word says that word."""

import pytest
import torch
from harness import randn

import asrloss

LETTERS = asrloss.Lexicon.from_characters("ehlo", word_separator=None)
DEFAULTS = {
    "ctc": lambda: asrloss.CTCLoss(lexicon=LETTERS),
    "asg": lambda: asrloss.ASGLoss(lexicon=LETTERS),
    "asg-garbage": lambda: asrloss.ASGLoss(lexicon=LETTERS, garbage=True),
    "lfmmi": lambda: asrloss.LFMMILoss(lexicon=LETTERS),
    "pieces": lambda: asrloss.WordPieceLoss(list("ehlo"), lexicon=LETTERS),
    "pieces-blank": lambda: asrloss.WordPieceLoss(list("ehlo"), "optional", lexicon=LETTERS),
    "pieces-forced": lambda: asrloss.WordPieceLoss(list("ehlo"), "forced", lexicon=LETTERS),
    "pieces-bigram": lambda: asrloss.WordPieceLoss(list("ehlo"), ngram=2, lexicon=LETTERS),
    "durations": lambda: asrloss.DurationCRFLoss(None, 4, lexicon=LETTERS),
}


@pytest.mark.parametrize("word", ["hello", "helo", "hellloo"])
@pytest.mark.parametrize("name", DEFAULTS)
def test_a_fitted_word_is_decoded(name, word):
    criterion = DEFAULTS[name]()
    logits = randn(16, criterion.num_outputs).requires_grad_()
    optimizer = torch.optim.Adam([logits, *criterion.parameters()], lr=0.3)
    for _ in range(100):
        optimizer.zero_grad()
        criterion(logits.log_softmax(1), word).backward()
        optimizer.step()
    assert criterion.decode(logits.log_softmax(1)) == LETTERS.encode(word)


def test_the_outputs_that_the_defaults_and_named_settings_take():
    assert asrloss.ASGLoss(4).num_outputs == asrloss.ASGLoss(4, garbage=True).num_outputs == 5
    assert asrloss.ASGLoss(4, num_replabels=0).num_outputs == 4
    assert asrloss.WordPieceLoss(["a", "b"]).num_outputs == 3
    assert asrloss.WordPieceLoss(["a", "b"], "none").num_outputs == 2
    assert asrloss.WordPieceLoss(["a", "b"], "optional", True).allow_repeats
