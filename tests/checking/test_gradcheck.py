"""`asrloss.gradcheck` passes what is right, fails what is wrong, and never passes on nothing."""

import copy
import math

import pytest
import torch
from harness import cases
from torch import nn
from torch.autograd.gradcheck import GradcheckError
from torch.nn.utils.rnn import pack_sequence

import asrloss
from asrloss import gradcheck

SCORES = torch.randn(6, 2, 4, generator=torch.Generator().manual_seed(0))
ARGUMENTS = (torch.tensor([[1, 2], [3, 3]]), [6, 5], [2, 2])


def with_gradient(tensor, change):
    """The same values, with `change` applied to the gradient that passes through."""
    view = tensor.view_as(tensor)
    view.register_hook(change)
    return view


def off_at(index, amount):
    def change(grad):
        grad = grad.clone()
        grad[index] += amount
        return grad

    return change


class Scaled(nn.Module):
    def __init__(self, change=lambda grad: grad):
        super().__init__()
        self.scale, self.change = nn.Parameter(torch.linspace(1, 2, 4)), change

    def forward(self, scores):
        return (scores * with_gradient(self.scale, self.change)).logsumexp((0, 2))


@cases()
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "zero_infinity": True}])
def test_each_criterion_passes_on_made_up_inputs(case, options):
    assert gradcheck(case.build(**options), max_entries=16) is True


@pytest.mark.parametrize(
    "build",
    [
        asrloss.CTCLoss,
        lambda: asrloss.CTCLoss(blank=7),
        lambda: asrloss.CTCLoss(topology="chain"),
        lambda: asrloss.ASGLoss(1, garbage=True),
        lambda: asrloss.LFMMILoss(num_tokens=40),
        lambda: asrloss.LFMMILoss(
            asrloss.NGram.estimate([[1, 2, 3, 4, 5, 6, 7], [7, 1, 2, 3, 4, 6]], 4, smoothing=None),
            den_scale=0.5,
        ),
    ],
)
def test_inputs_are_made_up_for_unusual_settings(build):
    assert gradcheck(build(), max_entries=16)


def test_given_inputs():
    lexicon = asrloss.Lexicon({"a": [["x"], ["x", "y"]], "b": [["y"] * 6]}, silence="z")
    criterion = asrloss.LFMMILoss(lexicon=lexicon, reduction="none")
    assert gradcheck(criterion, targets=["a b", "a"], max_entries=16)
    assert gradcheck(criterion, SCORES.half(), ["a a", "a"], [6, 4])
    assert gradcheck(criterion, pack_sequence([SCORES[:, 0], SCORES[:3, 1]]), ["a a", "a"])
    assert gradcheck(asrloss.ctc_loss, SCORES, *ARGUMENTS)
    with torch.no_grad():
        assert gradcheck(Scaled(), SCORES)


def test_a_part_that_is_detached_on_purpose_is_held_fixed():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = asrloss.LFMMILoss(asrloss.LearnedBigram(3, discriminative=False))

        def forward(self, *arguments):
            return self.inner(*arguments)

    criterion = Wrapper().double()
    assert gradcheck(criterion.inner)
    assert gradcheck(criterion, SCORES, *ARGUMENTS)
    # Behind a plain function nothing is held, and the detached term shows.
    with pytest.raises(GradcheckError, match=r"parameters\[0\]"):
        gradcheck(lambda *a: criterion(*a), SCORES, *ARGUMENTS, parameters=criterion.parameters())


def test_the_scores_of_a_graph():
    graph = asrloss.Fsa.from_str("0 0 1 0\n0 0 2 0\n0 0 3 0\n0 1 -1 0\n1")
    leaf = graph.scores = torch.tensor([0.5, -1, 0, 2], dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda x: asrloss.graph_score(graph, x), SCORES, parameters=[leaf])
    assert gradcheck(asrloss.LFMMILoss(graph), parameters=[leaf], max_entries=16)
    assert leaf.tolist() == [0.5, -1, 0, 2]
    assert leaf.grad is None


def test_the_criterion_and_its_inputs_are_left_untouched():
    criterion, scores = asrloss.ASGLoss(4, num_replabels=0), SCORES.double().requires_grad_()
    nn.init.normal_(criterion.transitions)
    before, random_state = copy.deepcopy(criterion.state_dict()), torch.get_rng_state()
    assert gradcheck(criterion, scores, *ARGUMENTS, max_entries=8)
    assert gradcheck(criterion, max_entries=8)
    torch.testing.assert_close(criterion.state_dict(), before, rtol=0, atol=0)
    assert criterion.transitions.grad is None
    assert scores.grad is None
    assert torch.equal(scores, SCORES.double())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_torchs_ctc_is_right_only_behind_a_log_softmax():
    criterion = nn.CTCLoss()
    assert gradcheck(lambda x, *rest: criterion(x.log_softmax(2), *rest), SCORES, *ARGUMENTS)
    assert gradcheck(criterion, SCORES, *ARGUMENTS, raise_exception=False) is False
    with pytest.raises(GradcheckError, match="wrong gradient"):
        gradcheck(criterion, SCORES, *ARGUMENTS)


def test_the_message_names_the_worst_entry():
    def criterion(scores):
        scores = with_gradient(scores, off_at((0, 0, 0), -1.5e-3))
        return with_gradient(scores, off_at((4, 1, 2), -1.5)).sum()

    message = r"at scores\[4, 1, 2\]: backward gives 2, finite differences give (1|0\.99).* of 2 "
    with pytest.raises(GradcheckError, match=message):
        gradcheck(criterion, SCORES)
    with pytest.raises(GradcheckError, match=r"loss\[\d\] at scale\[3\]"):
        gradcheck(Scaled(off_at(3, 0.01)), SCORES)


@pytest.mark.parametrize(
    "criterion",
    [
        lambda x: with_gradient(x.square().sum(), torch.ones_like),  # Ignores the upstream.
        lambda x: with_gradient(x.square().sum((0, 2)), lambda g: g.flip(0)),  # Swaps utterances.
        lambda x: with_gradient(x, off_at((0, 0, 0), math.nan)).sum(),
        lambda x: with_gradient(x, lambda g: 1.001 * g).sum(),
        lambda x: x.detach().sum(),
        lambda x: x.sum() + x[0, 0, 0].detach(),
    ],
)
def test_wrong_gradients_fail(criterion):
    with pytest.raises(GradcheckError, match="wrong gradient"):
        gradcheck(criterion, SCORES)


def test_an_error_outside_the_sampled_entries_is_still_found():
    with pytest.raises(GradcheckError, match="random direction"):
        gradcheck(lambda x: x.sum() - x[3, 1, 1] + x[3, 1, 1].detach(), SCORES, max_entries=2)


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (lambda x: asrloss.CTCLoss()(x, [[1] * 9, [1]]), r"loss is \[inf\]"),
        (lambda x: asrloss.CTCLoss(zero_infinity=True)(x, [[1] * 9] * 2), "does not depend"),
        (lambda x: x.sum() * math.nan, r"loss is \[nan\]"),
        (lambda x: x[:0], r"loss is \[\]"),
        (lambda x: x.float().sum(), "float32"),
        (lambda x: (x * torch.rand_like(x)).sum(), "repeat"),
    ],
)
def test_nothing_passes_without_being_checked(criterion, message):
    with pytest.raises(GradcheckError, match=message):
        gradcheck(criterion, SCORES)
    assert gradcheck(criterion, SCORES, raise_exception=False) is False


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((asrloss.CTCLoss,), {}, "instance"),
        ((nn.CTCLoss(),), {}, "pass the scores"),
        ((asrloss.CTCLoss(),), {"input_lengths": [3]}, "input_lengths"),
        ((asrloss.ASGLoss(3, num_replabels=0),), {"targets": [[]]}, "no path"),
        ((torch.sum, SCORES.long()), {}, "scores"),
        ((lambda x: (x, x), SCORES), {}, "return a tensor"),
        ((torch.sum, SCORES), {"eps": 0}, "eps"),
        ((torch.sum, SCORES), {"rtol": math.nan}, "rtol"),
        ((torch.sum, SCORES), {"max_entries": 0}, "max_entries"),
        ((torch.sum, SCORES), {"parameters": [torch.ones(2)]}, "requires grad"),
        ((torch.sum, SCORES), {"parameters": [torch.ones(2, requires_grad=True)]}, "float64"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gradcheck(*arguments, **options, raise_exception=False)
