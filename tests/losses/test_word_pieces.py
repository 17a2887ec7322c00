"""`WordPieceLoss` on plain text, and with graphs of transitions."""

import itertools
import pickle

import definitions
import numpy as np
import oracle
import pytest
import torch
from criteria import exact_randn, to_fsa
from harness import TOLERANCES, assert_within, both_dtypes, run

import asrloss
from asrloss import WordPieceLoss

PIECES = ["a", "b", "ab"]
KINDS = [("none", True), ("optional", True), ("optional", False), ("forced", True)]
TEXTS, LENGTHS = ["aab", "abab", "", "b", "bb"], [5, 5, 2, 3, 2]
# Label 0 backs off, and state 1 remembers a first column.
BACK_OFF = oracle.Graph(
    (
        *((0, 1 if label == 1 else 2, label) for label in (1, 3)),
        (0, 2, 0),
        (1, 1, 1),
        (1, 2, 2),
        (1, 2, 0),
        (1, 3, -1),
        *((2, 1 if label == 1 else 2, label) for label in (1, 2, 3, 4)),
        (2, 3, -1),
    ),
    epsilon=0,
)


class Weighted:
    """The paths of `pieces`, each once for each way through a graph of transitions."""

    def __init__(self, pieces, graph):
        self.pieces, self.free = pieces, oracle.Walks(graph, 1)

    def paths(self, frames):
        ways = {}
        for path in self.free.paths(frames):
            ways.setdefault(path.columns, []).append(path.arcs)
        for path in self.pieces.paths(frames):
            yield from (path._replace(arcs=arcs) for arcs in ways.get(path.columns, []))

    def to_tokens(self, labels):
        return labels


def ngram(columns, order):
    histories = [h for n in range(order) for h in itertools.product(range(columns), repeat=n)]
    arcs = []
    for state, history in enumerate(histories):
        for k in range(columns):
            longer = (*history, k)
            arcs.append((state, histories.index(longer[len(longer) == order :]), k + 1))
        arcs.append((state, len(histories), -1))
    return oracle.Graph(tuple(arcs))


def problem(blank, repeats, transitions):
    """The criterion, its paths, those of its denominator, and their weights."""
    pieces = definitions.Pieces(tuple(map(tuple, PIECES)), blank, repeats)
    if not transitions:
        return WordPieceLoss(PIECES, blank, repeats, reduction="none"), pieces, None, np.zeros(0)
    graph = BACK_OFF if transitions == "graph" else ngram(len(pieces.columns), transitions)
    learned, fixed = exact_randn((2, len(graph.arcs)), 1)
    options = {"transitions": to_fsa(graph, fixed)} if graph is BACK_OFF else {"ngram": transitions}
    criterion = WordPieceLoss(PIECES, blank, repeats, **options, reduction="none")
    assert not criterion.transition_scores.any()
    criterion.transition_scores.detach().view(-1).copy_(learned)
    weights = learned + fixed if graph is BACK_OFF else learned
    return criterion, Weighted(pieces, graph), oracle.Walks(graph, 1), weights.numpy()


@pytest.mark.parametrize(
    ("blank", "repeats", "transitions"),
    [
        *((*kind, 0) for kind in KINDS),
        *((*kind, order) for kind, order in zip(KINDS, (3, 1, 2, 2), strict=True)),
        *((*kind, "graph") for kind in KINDS[1:]),
    ],
)
def test_against_enumeration(blank, repeats, transitions):
    criterion, paths, free, weights = problem(blank, repeats, transitions)
    scores = exact_randn((5, len(TEXTS), criterion.num_outputs), 0)
    losses, grad, counts = [], np.zeros(scores.shape), np.zeros_like(weights)
    decoded = criterion.decode(scores, LENGTHS)
    for n, (text, frames) in enumerate(zip(TEXTS, LENGTHS, strict=True)):
        own = scores[:frames, n].numpy()
        right = oracle.term(paths, own, weights, {tuple(text): 0.0})
        every = oracle.term(free, own, weights) if free else oracle.Term(0, 0, 0)
        losses.append(every.total - right.total)
        if right.total > -np.inf:
            grad[:frames, n] = every.score_counts - right.score_counts
            counts += every.weight_counts - right.weight_counts
        best = ["".join(each) for each in oracle.best_readings(paths, own, weights)]
        assert "".join(PIECES[k] for k in decoded[n]) == min(best, key=len)
    for dtype, (for_loss, for_gradient) in TOLERANCES.items():
        outcome = run(criterion.to(dtype), scores.to(dtype), TEXTS, LENGTHS)
        assert_within(outcome.loss, losses, for_loss)
        assert_within(outcome.grad, grad, for_gradient)
        if transitions:
            assert_within(outcome.parameter_grad.flatten(), counts, for_gradient)
    assert asrloss.gradcheck(criterion, scores[:, :2], ["ab", "b"], max_entries=8)


def test_a_path_backs_off_once_where_many_pieces_share_a_hub():
    pieces = list("abcdefghi")
    loop = [(0, 1, 0), *((1, 0, k + 1) for k in range(9)), (1, 2, -1)]
    criterion = WordPieceLoss(
        pieces, "none", transitions=to_fsa(oracle.Graph(loop), [0.0] * len(loop))
    )
    scores = exact_randn((6, 9), 0)
    runs = [k for k, _ in itertools.groupby(scores.argmax(1).tolist())]
    assert criterion.decode(scores) == runs
    nested = ["a" * size for size in range(1, 10)]
    with_graph = WordPieceLoss(
        nested, "none", transitions=to_fsa(oracle.Graph(loop), [0.0] * len(loop))
    )
    wanted = WordPieceLoss(nested, "none")(scores.log_softmax(1), "a" * 20)
    assert_within(with_graph(scores, "a" * 20), wanted, 1e-12)


@both_dtypes
def test_ids_and_prepared_targets_stand_for_their_text(dtype):
    criterion, scores = (
        WordPieceLoss(PIECES, "none", reduction="none"),
        exact_randn((6, 2, 3), 0).to(dtype),
    )
    wanted = criterion(scores, ["aab", "b"])
    prepared = pickle.loads(pickle.dumps(criterion.prepare(["aab", "b"])))
    for arguments in ([[[0, 2], [1]]], [torch.tensor([0, 0, 1, 1]), None, [3, 1]], [prepared]):
        assert torch.equal(pickle.loads(pickle.dumps(criterion))(scores, *arguments), wanted)
    assert_within(
        WordPieceLoss(PIECES, "none")(scores, ["aab", "b"]), (wanted[0] / 3 + wanted[1]) / 2, 1e-6
    )


def test_words_are_joined_by_one_space_or_marked_by_the_prefix():
    scores = exact_randn((9, 4), 0)
    spaced = WordPieceLoss(["a", "\xe9", " ", " a"], "none", reduction="sum")
    assert spaced(scores, " a \t a e\u0301") == spaced(scores, [0, 3, 2, 1])
    marked = WordPieceLoss(
        ["a", "b", "\u2581", "\u2581a"], "none", word_prefix="\u2581", reduction="sum"
    )
    assert marked(scores, "ab b") == marked(scores, [3, 1, 2, 1])
    assert marked.align(scores, "ab b").words == ["ab", "b"]


def test_with_a_lexicon_a_string_is_a_token_or_else_its_characters():
    lexicon = asrloss.Lexicon.from_characters("ab", silence="SIL")
    criterion = WordPieceLoss(["a", "b", " ", "SIL", " ab"], "none", lexicon=lexicon)
    assert criterion.pieces[3:] == (("SIL",), (" ", "a", "b"))
    scores = 20 * torch.eye(5)[[1, 4, 4]]
    assert criterion.decode(scores) == lexicon.encode("b ab")
    assert criterion.align(scores, "b ab").words == ["b", "ab"]
    assert asrloss.BeamDecoder(criterion)(scores)[0].text == "b ab"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WordPieceLoss("ab"), "pieces must be a list"),
        (lambda: WordPieceLoss([]), "pieces is empty"),
        (lambda: WordPieceLoss(["a", ""]), "piece 1 is empty"),
        (lambda: WordPieceLoss(["a", 3]), "piece 1 must be a string"),
        (lambda: WordPieceLoss(["a", "b", "a"]), "pieces 0 and 2 are both 'a'"),
        (lambda: WordPieceLoss(["a"], lexicon=asrloss.Lexicon.from_characters("b")), "'a' of"),
        (lambda: WordPieceLoss(PIECES, "last"), "blank must be one of"),
        (lambda: WordPieceLoss(PIECES, "none", allow_repeats=False), "needs blank='optional'"),
        (lambda: WordPieceLoss(PIECES, "none", ngram=30), r"3\^30 transitions"),
        (lambda: WordPieceLoss(PIECES, ngram=1, transitions=asrloss.fsa.ctc_topo(2)), "not both"),
        (lambda: WordPieceLoss(PIECES, "none", transitions=asrloss.fsa.ctc_topo(4)), "has label 4"),
        (
            lambda: WordPieceLoss(PIECES, "none", transitions=asrloss.fsa.ctc_topo(3)),
            "transitions.*cycle",
        ),
        (lambda: WordPieceLoss(PIECES).prepare(["a", "abca"]), "utterance 1.*'ca'"),
        (lambda: WordPieceLoss(PIECES).prepare(["a b"]), "word_prefix"),
        (lambda: WordPieceLoss(PIECES, "none").prepare([[0], [3]]), "utterance 1.*label 3"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("blank", ["none", "last"])
def test_a_blank_that_is_set_later_is_checked(blank):
    criterion = WordPieceLoss(PIECES, "optional", allow_repeats=False)
    criterion.blank = blank
    with pytest.raises(ValueError, match=f"blank.*not '{blank}'"):
        criterion(torch.zeros(4, criterion.num_outputs), "aa")
