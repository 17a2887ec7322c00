"""The scores of a criterion's graph, where they are an `nn.Parameter`, are the criterion's own."""

import copy
import pickle

import pytest
import torch
from harness import randn
from locations import SAMPLES
from torch.nn.utils import parametrize, prune

import asrloss
import asrloss.fsa as k2

SCORES, TARGETS = randn(6, 2, 3), [[1, 2], [2]]


def learned(graph, seed=0):
    graph.scores = torch.nn.Parameter(randn(graph.num_arcs, seed=seed))
    return graph


def unigram():
    return k2.Fsa.from_str("0 0 1 0\n0 0 2 0\n0 1 -1 0\n1")


def numerator(target):
    return k2.ctc_graph([target])[0]


OWNERS = {
    "lm": lambda: asrloss.LFMMILoss(learned(unigram())),
    "leaky-lm": lambda: asrloss.LFMMILoss(learned(unigram()), leaky_hmm=0.5),
    "denominator": lambda: asrloss.LFMMILoss(denominator=learned(k2.ctc_topo(2)), num_tokens=2),
    "graph-denominator": lambda: asrloss.GraphLoss(numerator, learned(k2.ctc_topo(2))),
}


@pytest.fixture(params=OWNERS)
def name(request):
    return request.param


@pytest.fixture
def trained(name):
    criterion = OWNERS[name]()
    before = criterion(SCORES, TARGETS)
    before.backward()
    torch.optim.SGD(criterion.parameters(), lr=1).step()
    assert criterion(SCORES, TARGETS) < before
    return criterion


@pytest.mark.parametrize("tool", ["prune", "parametrize", "replicate"])
def test_torch_may_put_a_computed_tensor_in_their_place(name, tool):
    criterion, twin = OWNERS[name](), OWNERS[name]()
    ((key, parameter),), (wanted,) = criterion.named_parameters(), twin.parameters()
    if tool == "prune":
        prune.identity(criterion, key)
    elif tool == "parametrize":
        parametrize.register_parametrization(criterion, key, torch.nn.Identity())
    else:  # as DataParallel does
        criterion = criterion._replicate_for_data_parallel()
        setattr(criterion, key, parameter.clone())
    criterion(SCORES, TARGETS).backward(), twin(SCORES, TARGETS).backward()
    torch.testing.assert_close(parameter.grad, wanted.grad)


def test_they_are_a_parameter_and_in_the_state_dict(name, trained):
    attribute = name.split("-")[-1]
    assert list(trained.state_dict()) == [f"{attribute}_scores"]
    (parameter,) = torch.nn.ModuleList([trained]).parameters()
    assert parameter is getattr(trained, attribute).scores
    assert trained.double()(SCORES, TARGETS).requires_grad and parameter.dtype == torch.float64


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_restores_them(name, trained, assign):
    fresh = OWNERS[name]()
    fresh.load_state_dict(copy.deepcopy(trained.state_dict()), assign=assign)
    loss = fresh(SCORES, TARGETS)
    assert loss == trained(SCORES, TARGETS)
    assert torch.autograd.grad(loss, list(fresh.parameters()))[0].any()
    called = torch.func.functional_call(OWNERS[name](), trained.state_dict(), (SCORES, TARGETS))
    assert called == loss


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own(trained, clone):
    other = clone(trained)
    loss = other(SCORES, TARGETS)
    assert loss == trained(SCORES, TARGETS)
    assert torch.autograd.grad(loss, list(other.parameters()))[0].any()


def test_other_scores_or_another_graph_take_their_place():
    criterion = OWNERS["lm"]()
    criterion.lm.scores = torch.zeros(3)
    assert criterion(SCORES, TARGETS) == asrloss.LFMMILoss(unigram())(SCORES, TARGETS)
    assert not criterion.state_dict()
    criterion.lm = learned(unigram(), seed=1)
    assert torch.equal(criterion.state_dict()["lm_scores"], randn(3, seed=1))
    for listed in (torch.nn.Module.parameters, lambda module: module.state_dict().values()):
        holder = torch.nn.ModuleList([asrloss.LFMMILoss(unigram())])
        learned(holder[0].lm)
        torch.testing.assert_close(list(listed(holder)), [randn(3)])


def test_what_was_stored_without_them_opens():
    path = SAMPLES / "stored/graph-scores-1.pt"
    stored = torch.load(path, weights_only=False)
    fresh = OWNERS["lm"]()
    fresh.load_state_dict(stored["state_dict"])
    for criterion in (stored["criterion"], fresh):
        assert list(criterion.state_dict()) == ["lm_scores"]
        assert criterion(SCORES, TARGETS).item() == pytest.approx(stored["loss"], rel=1e-5)
    with pytest.raises(RuntimeError, match=r"Missing key.*lm_scores"):
        fresh.load_state_dict(asrloss.LFMMILoss(unigram()).state_dict())
