"""What a subclass of `Criterion` gets from its three methods."""

import math

import pytest
import torch
from harness import randn

import asrloss
import asrloss.fsa as k2

SCORES, TARGETS, LENGTHS = randn(6, 3, 4), [[1, 2], [3, 3], [2]], [6, 2, 4]  # The second is short.


class Made(asrloss.Criterion):
    def __init__(self, graphs, extra=None, **options):
        super().__init__(**options)
        self.make, self.extra = graphs, extra

    def graphs(self, frames, targets):
        return self.make(list(targets))

    def extra_term(self, frames, targets):
        return self.extra and self.extra(frames)


def ctc(targets):
    return [(-1, k2.ctc_graph(targets))]


def squares(frames):
    return frames.padded().scores.square().sum((1, 2))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "frame"])
def test_three_signed_graphs_and_an_extra_term(backend, reduction):
    def graphs(targets):
        each = [k2.ctc_graph([target]) for target in targets]
        return [(-2, each), (0.5, k2.ctc_topo(3)), (1, k2.ctc_graph(targets))]

    scores, twin = (SCORES.double().requires_grad_() for _ in range(2))
    criterion = Made(graphs, squares, reduction=reduction, zero_infinity=True)
    found = criterion(scores.to(backend.device), TARGETS, LENGTHS).cpu()

    def by_torch(n):
        own = twin[: LENGTHS[n], n]
        call = own.log_softmax(1), torch.tensor(TARGETS[n]), [len(own)], [len(TARGETS[n])]
        normalized = torch.nn.functional.ctc_loss(*call, reduction="sum")
        return normalized - 0.5 * own.logsumexp(1).sum() + own.square().sum()

    losses = torch.stack([by_torch(0), twin.new_zeros(()), by_torch(2)])
    wanted = {
        "none": losses,
        "sum": losses.sum(),
        "mean": (losses / torch.tensor([2, 2, 1])).mean(),
        "frame": losses.sum() / 10,
    }[reduction]
    torch.testing.assert_close(found, wanted)
    upstream = torch.linspace(-1, 2, found.numel(), dtype=torch.float64).reshape(found.shape)
    found.backward(upstream), wanted.backward(upstream)
    torch.testing.assert_close(scores.grad, twin.grad)


def test_an_extra_term_that_is_not_finite_gives_a_status(backend):
    terms = torch.tensor([math.inf, 1.0, math.nan], requires_grad=True)
    scores = SCORES.clone().to(backend.device).requires_grad_()
    losses, stats = Made(ctc, lambda _: terms, reduction="none")(scores, TARGETS, return_stats=True)
    assert [status.name for status in stats.status] == ["NOT_ALLOWED", "OK", "NAN"]
    assert losses[0] == math.inf and losses[2].isnan()
    losses[:2].sum().backward()
    assert terms.grad.tolist() == [0, 1, 0] and not scores.grad[:, 0].any()


@pytest.mark.parametrize("method", ["graphs", "extra_term"])
def test_an_override_in_a_subclass_of_ctc_counts_in_a_plain_call(backend, method):
    overrides = {
        "graphs": lambda self, *call: 2 * list(asrloss.CTCLoss.graphs(self, *call)),
        "extra_term": lambda self, frames, targets: each,
    }
    call = SCORES.to(backend.device), torch.tensor([[1], [3], [2]]), LENGTHS, [1, 1, 1]
    each = asrloss.ctc_loss(*call, reduction="none")
    doubled = type("Doubled", (asrloss.CTCLoss,), {method: overrides[method]})(reduction="sum")
    torch.testing.assert_close(doubled(*call), 2 * each.sum())


READ_OTHER_SCORES = {
    "logits": (asrloss.CTCLoss, {"from_logits": True}),
    "stc": (asrloss.STCLoss, {"insertion_prob": 0.3}),
    "otc": (asrloss.OTCLoss, {}),
    "boost": (asrloss.LFMMILoss, {"num_tokens": 3, "boost": 0.5, "den_scale": 0.9}),
}


@pytest.mark.parametrize("order", [1, -1], ids=["after", "before"])
@pytest.mark.parametrize("name", READ_OTHER_SCORES)
def test_a_graph_added_to_a_built_in_loss_reads_the_models_scores(backend, name, order):
    base, options = READ_OTHER_SCORES[name]

    class Extended(base):
        def graphs(self, frames, targets):
            first, second = [list(super().graphs(frames, targets)), [(0.5, topology)]][::order]
            return first + second

    topology, options = k2.ctc_topo(3), {**options, "reduction": "none", "zero_infinity": True}
    scores, lengths = SCORES.double().to(backend.device).requires_grad_(), [6, 0, 4]
    found, stats = Extended(**options)(scores, TARGETS, lengths, return_stats=True)
    own, own_stats = base(**options)(scores, TARGETS, lengths, return_stats=True)
    added = asrloss.graph_score(topology, scores, lengths)
    wanted = own + 0.5 * added * added.new_tensor([1, 0, 1])  # The second has no path.
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), scores) for x in (found, wanted)))
    assert stats.status == own_stats.status
    if order < 0 or own_stats.numerator is None:
        torch.testing.assert_close(stats.numerator if order < 0 else stats.denominator, added)


def test_a_subclass_may_ask_its_base_for_the_graphs_of_other_targets():
    class TwoTranscripts(asrloss.LFMMILoss):
        def graphs(self, frames, targets):
            yield from super().graphs(frames, targets)
            yield from super().graphs(frames, self.prepare(others))

    others, options = [[3], [1], [1, 1]], {"num_tokens": 3, "reduction": "none"}
    wanted = sum(asrloss.LFMMILoss(**options)(SCORES, each) for each in (TARGETS, others))
    torch.testing.assert_close(TwoTranscripts(**options)(SCORES, TARGETS), wanted)


@pytest.mark.parametrize("method", ["forward", "align", "posteriors"])
def test_an_id_past_num_tokens_is_refused_though_the_scores_have_its_class(method):
    with pytest.raises(ValueError, match="utterance 1"):
        getattr(Made(ctc, num_tokens=2, num_outputs=4), method)(SCORES, TARGETS)


def test_it_aligns_by_its_first_graphs_and_decodes_only_with_a_graph_to_search():
    criterion, ours = Made(ctc), asrloss.CTCLoss()
    call = SCORES, TARGETS, LENGTHS
    found, wanted = criterion.align(*call), ours.align(*call)
    assert [each.token_spans for each in found] == [each.token_spans for each in wanted]
    torch.testing.assert_close(criterion.posteriors(*call), ours.posteriors(*call))
    with pytest.raises(TypeError, match="no search_graph"):
        criterion.decode(SCORES)
    criterion.search_graph = lambda frames, purpose: k2.ctc_topo(3)
    assert criterion.decode(SCORES, LENGTHS) == ours.decode(SCORES, LENGTHS)
    best = [each[0].tokens for each in asrloss.BeamDecoder(criterion)(SCORES, LENGTHS)]
    assert best == ours.decode(SCORES, LENGTHS)


def test_the_scores_of_a_graph_in_any_attribute_are_a_parameter():
    criterion = Made(lambda targets: [*ctc(targets), (1, criterion.competitors)])
    graph = k2.ctc_topo(3)
    graph.scores = torch.nn.Parameter(graph.scores)
    criterion.competitors = graph
    assert dict(criterion.named_parameters()) == {"competitors_scores": graph.scores}
    lower = {"competitors_scores": torch.full_like(graph.scores, -1.0)}
    call = SCORES[:, 0], [1]
    found = torch.func.functional_call(criterion, lower, call)
    torch.testing.assert_close(found, criterion(*call) - 7)  # An arc a frame, and the final one.


def test_a_subclass_that_vouches_for_its_parameters_compiles():
    class Weighted(asrloss.Criterion, compiles=True):
        def __init__(self):
            super().__init__(zero_infinity=True)
            self.weight = torch.nn.Parameter(torch.tensor(0.5))

        def graphs(self, frames, targets):
            return ctc(list(targets))

        def extra_term(self, frames, targets):
            return self.weight * squares(frames)

    criterion, call = Weighted(), (SCORES, torch.tensor([[1], [3], [2]]), LENGTHS, [1, 1, 1])
    torch.compiler.reset()
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    found = (torch.autograd.grad(each(*call), criterion.weight) for each in (criterion, compiled))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("graphs", "extra", "message"),
    [
        (lambda targets: [k2.ctc_graph(targets)], None, r"\(sign, graphs\) pairs"),
        (lambda targets: [(torch.ones(()), k2.ctc_topo(3))], None, "sign of a graph must be"),
        (lambda targets: [(1, targets)], None, r"graphs\[0\], utterance 0 must be an Fsa"),
        (lambda targets: ctc(targets[:2]), None, "2 graphs for 3 utterances"),
        (lambda targets: [*ctc(targets), (1, k2.ctc_topo(4))], None, r"graphs\[1\]: .* label 4"),
        (ctc, lambda frames: torch.zeros(()), "a value for each of the 3 utterances"),
    ],
)
def test_mistakes_are_named(graphs, extra, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Made(graphs, extra)(SCORES, TARGETS)


def test_the_base_class_is_no_loss():
    with pytest.raises(NotImplementedError, match="must override graphs"):
        asrloss.Criterion()(SCORES, TARGETS)
