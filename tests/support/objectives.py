"""The trainer's objective on a tiny lexicon, and one step of it."""

import torch

import asrloss
from asrloss.training._config_file import load_config
from asrloss.training._criteria import Objective, estimate_lm

WORDS = {"a": [["A"], ["E"]], "bee": [["B", "E", "E"]]}
LEXICON = asrloss.Lexicon(WORDS, silence="SIL", oov="a")  # A, B, E and SIL are 1 to 4.
TEXTS = ["a bee", "bee", "what", ""]
LENGTHS = [9, 3, 4, 2]  # "bee" needs 4 frames.


def objective(*overrides):
    config = load_config("demo", ["corpus=c", *overrides])
    config.check_plugins()
    return Objective(config, LEXICON, estimate_lm(config, LEXICON, TEXTS))


def call(module, progress=0.0, targets=TEXTS, lengths=LENGTHS):
    """The loss, the stats and the gradient before a log_softmax."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, 9, module.num_outputs, generator=generator, dtype=torch.float64)
    segments = asrloss.Segments(range(4), [0] * 4, lengths)
    loss, stats = module(logits.requires_grad_().log_softmax(-1), targets, segments, progress)
    loss.backward()
    return loss.detach(), stats, logits.grad
