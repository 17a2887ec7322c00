"""`MinimumRiskLoss`: where hypotheses come from, and how their errors are counted."""

import itertools
import pickle

import pytest
import torch
from criteria import exact_randn
from definitions import edit_distance
from harness import assert_within

import asrloss
from asrloss import BeamDecoder, CTCLoss, Lexicon, MinimumRiskLoss

LETTERS = Lexicon.from_characters("ab")
WORDS = Lexicon({"a": [["A"]], "bee": [["B"]], "be": [["B"]], "ab": [["A", "B"]]})


def risk(base, scores, hypotheses, errors, temperature=1.0):
    """For (T, C) scores. A denominator is the same for all, and so cancels."""
    base.reduction = "none"
    losses = torch.stack([base(scores, each) for each in hypotheses])
    return (-losses / temperature).softmax(0) @ scores.new_tensor(errors)


@pytest.mark.parametrize(
    "base",
    [
        CTCLoss(from_logits=True, delay_penalty=0.5),
        asrloss.GraphLoss(
            lambda target: asrloss.fsa.ctc_graph([target]), asrloss.fsa.ctc_topo(3), num_tokens=3
        ),
        asrloss.ASGLoss(3, num_replabels=1),
        asrloss.LFMMILoss(num_tokens=3),
        asrloss.DurationCRFLoss(4, 2),
    ],
    ids=lambda base: type(base).__name__,
)
def test_fixed_hypotheses_give_the_expected_errors_and_pass_gradcheck(base):
    for seed, parameter in enumerate(base.double().parameters()):
        parameter.detach().copy_(exact_randn(parameter.shape, seed))
    criterion, scores = (
        MinimumRiskLoss(base, temperature=0.5, reduction="sum"),
        exact_randn((5, 4), 9),
    )
    hypotheses = [[1, 2], [2], [2, 1, 1], [2], [1, 2] * 3]  # one twice, and one too long

    def loss(scores):
        return criterion(scores, [1, 2], hypotheses=hypotheses)

    assert_within(loss(scores), risk(base, scores, hypotheses[:3], [0, 1, 2], 0.5).detach(), 1e-12)
    assert asrloss.gradcheck(loss, scores, parameters=base.parameters(), max_entries=12)


def test_an_n_best_list_of_everything_gives_the_exact_expectation():
    base, scores = CTCLoss(num_tokens=2), exact_randn((4, 3), 0)
    every = [list(each) for size in range(5) for each in itertools.product((1, 2), repeat=size)]
    wanted = risk(base, scores, every, [edit_distance(each, [2, 1]) for each in every])
    decoder = BeamDecoder(base, beam=100.0)
    criterion = MinimumRiskLoss(base, len(every), decoder=decoder, reduction="sum")
    assert_within(pickle.loads(pickle.dumps(criterion))(scores, [2, 1]), wanted, 1e-12)


def test_samples_follow_the_scores_at_the_temperature():
    drawn = []

    class Watched(CTCLoss):
        def decode(self, *arguments):
            drawn.append(super().decode(*arguments))
            return drawn[-1]

    scores = 2 * torch.tensor([0.2, 0.5, 0.3]).log().expand(1, 2000, 3)
    torch.manual_seed(0)
    MinimumRiskLoss(Watched(), 2, temperature=2.0)(scores, [[1]] * 2000)
    assert drawn[0] == [[1]] * 2000
    shares = [drawn[1].count(each) / 2000 for each in ([], [1], [2])]
    assert shares == pytest.approx([0.2, 0.5, 0.3], abs=0.035)


def test_sampling_passes_gradcheck():
    assert asrloss.gradcheck(MinimumRiskLoss(asrloss.ASGLoss(3), 3), max_entries=8)


@pytest.mark.parametrize("form", ["strings", "ids", "pieces"])
def test_word_errors(form):
    base = CTCLoss(lexicon=LETTERS)
    texts = hypotheses = ["ab a", "aba", "b a", "ab a b"]
    if form == "ids":
        hypotheses = [LETTERS.encode(text) for text in texts]
    if form == "pieces":
        base = asrloss.WordPieceLoss(["a", "b", " ", "ab"], "none")
        hypotheses = [[3, 2, 0], [0, 1, 2, 0], [3, 0], [1, 2, 0], [3, 2, 0, 2, 1]]  # "ab a" twice
    criterion, scores = MinimumRiskLoss(base, unit="word", reduction="sum"), exact_randn((8, 4), 0)
    wanted = risk(base, scores, texts, [0, 2, 1, 1])
    prepared = pickle.loads(pickle.dumps(criterion.prepare(["ab a"])))
    for target in ("ab a", prepared, hypotheses[0]):
        assert_within(criterion(scores, target, hypotheses=hypotheses), wanted, 1e-12)


def test_a_decoder_gives_the_words_of_a_dictionary():
    base, scores = CTCLoss(lexicon=WORDS), exact_randn((4, 3), 0)
    decoder = BeamDecoder(base)
    found = decoder(scores, nbest=6)
    errors = [edit_distance(each.words, ["a", "bee"]) for each in found]
    criterion = MinimumRiskLoss(base, 6, decoder=decoder, unit="word", reduction="sum")
    wanted = risk(base, scores, [each.tokens for each in found], errors)
    assert_within(criterion(scores, "a bee"), wanted, 1e-12)
    assert criterion.align(scores, "a bee").words == ["a", "bee"]


def test_a_huge_offset_of_a_frame_changes_nothing():
    criterion, scores = MinimumRiskLoss(CTCLoss()), exact_randn((5, 3), 0).float()
    scores[2] = 0
    wanted = criterion(scores, [1], hypotheses=[[1], [2, 1]])
    scores[2] = torch.finfo(torch.float32).min
    assert_within(criterion(scores, [1], hypotheses=[[1], [2, 1]]), wanted, 1e-5)


def test_the_base_sees_its_prior_and_its_columns_as_in_a_call_of_its_own():
    def base():
        return CTCLoss(prior_scale=1.0, prior_momentum=0.5, from_logits=True, num_tokens=2)

    scores, hypotheses, fixed = exact_randn((5, 3), 0), [[1], [2, 1]], base().eval()
    criterion = MinimumRiskLoss(base(), criterion_weight=1.0)
    wanted = risk(fixed, scores, hypotheses, [0, 1]) + fixed(scores, [1])
    assert_within(criterion(scores, [1], hypotheses=hypotheses), wanted, 1e-12)
    assert not torch.equal(criterion.criterion.log_prior, fixed.log_prior)


def test_words_of_concatenated_targets_that_are_all_empty():
    criterion = MinimumRiskLoss(CTCLoss(lexicon=LETTERS), unit="word")
    empty = criterion.prepare(torch.zeros(0, dtype=torch.int64), [0, 0])
    assert criterion(exact_randn((4, 2, 4), 0), empty, hypotheses=[["a b"], ["a b"]]) == 2


def test_a_temperature_that_is_set_later_is_checked():
    with pytest.raises(ValueError, match="temperature"):
        MinimumRiskLoss(CTCLoss()).temperature = 0


def test_an_utterance_with_no_possible_hypothesis_has_no_path():
    scores = exact_randn((2, 3, 3), 0).requires_grad_()
    criterion = MinimumRiskLoss(CTCLoss(), zero_infinity=True)
    hypotheses = [[[1, 1]], [], [[1], [2]]]
    loss, stats = criterion(scores, [[1]] * 3, hypotheses=hypotheses, return_stats=True)
    loss.backward()
    assert stats.status == ["not allowed", "not allowed", "ok"]
    assert scores.grad.any(0).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("base", "options", "hypotheses", "message"),
    [
        (torch.nn.CTCLoss(), {}, None, "criterion must be a criterion of asrloss"),
        (asrloss.STCLoss(0.5), {}, None, "STCLoss"),
        (CTCLoss(), {"temperature": 0}, None, "temperature"),
        (CTCLoss(), {"num_hypotheses": 1}, None, "num_hypotheses"),
        (CTCLoss(), {"lexicon": LETTERS}, None, "lexicon"),
        (CTCLoss(lexicon=WORDS), {"unit": "word"}, None, "needs words"),
        (CTCLoss(), {}, [[[1]], [[1]]], "each of the 1 utterances"),
        (CTCLoss(), {}, [[1, 2]], "list of id lists"),
        (CTCLoss(), {}, [["a"]], "unit='word'"),
        (CTCLoss(), {}, [[[1], [7]]], "hypotheses.*label 7"),
    ],
)
def test_bad_arguments(base, options, hypotheses, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MinimumRiskLoss(base, **options)(torch.zeros(4, 1, 3), [[1]], hypotheses=hypotheses)
