"""Another package's criteria, sound and flawed."""

import pytest
import torch
from torch import nn

import asrloss


class Scaled(nn.Module):
    """Has only torch's call."""

    def __init__(self, scale=1.0, reduction="mean"):
        super().__init__()
        self.scale, self.reduction = nn.Parameter(torch.tensor(float(scale))), reduction

    def forward(self, *arguments):
        return self.scale * nn.functional.ctc_loss(*arguments, reduction=self.reduction)


class Passing(nn.CTCLoss):
    def __init__(self, **options):
        super().__init__(**options)


def graphs(lexicon, **options):
    """CTC again, as a `GraphLoss`."""
    topology = asrloss.fsa.ctc_topo(lexicon.num_tokens)

    def numerator(target):
        graph = target if isinstance(target, asrloss.Fsa) else asrloss.fsa.linear_fsa(target)
        return asrloss.fsa.compose(topology, asrloss.fsa.arc_sort(graph))

    return asrloss.GraphLoss(numerator, topology, lexicon=lexicon, **options)


def averaging():
    return Scaled()


def deaf(lexicon):
    return asrloss.CTCLoss(lexicon=lexicon)


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """A package, installed as far as importlib.metadata can tell."""
    info = tmp_path / "theirs-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[asrloss.criteria]\nscaled = {__name__}:Scaled\naveraging = {__name__}:averaging\n"
        f"deaf = {__name__}:deaf\ntheir-asg = asrloss:ASGLoss\nctc = asrloss:ASGLoss\n"
        f"passing = {__name__}:Passing\ngraphs = {__name__}:graphs\n"
        "broken = no_such_module:Loss\nnumber = math:pi\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
