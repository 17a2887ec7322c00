"""Each option of CTC and LF-MMI by itself. cases_options.py takes them through the contract."""

import copy
import gzip
import math
import pickle
from itertools import product

import numpy as np
import oracle
import pytest
import torch
from cases_options import CtcOptions, MmiOptions, MmiReadyMade
from criteria import Ctc, Mmi, exact_randn, to_fsa
from hard_scores import masks_beside_a_path, masks_over_whole_frames
from harness import CPU, Batch, Subject, assert_identical, assert_within, run
from locations import SAMPLES
from shared_data import FORMATS, needs_samples

import asrloss
import asrloss.fsa as k2
from asrloss import CTCLoss, LFMMILoss, Status

TOPOLOGIES = ["standard", "modified", "selfless", "minimal", "chain"]
LINES = [("a", [0], 1.0), ("a", [0, 1], 0.5), ("b", [1, 1], 0.25), ("b", [1], 1.0)]
WSJ = FORMATS / "fst"

OPTIONS = {
    "ctc": Ctc,
    "delay": lambda **shared: CtcOptions(delay=0.75, **shared),
    "priors": lambda **shared: CtcOptions(prior_scale=0.5, **shared),
    "logits": lambda **shared: CtcOptions(from_logits=True, **shared),
    "mmi": Mmi,
    "biphones": lambda **shared: MmiOptions(biphones=True, **shared),
    "leak": lambda **shared: MmiOptions(leak=0.25, **shared),
    "boost": lambda **shared: MmiOptions(boost=0.5, **shared),
    "xent": lambda **shared: MmiOptions(xent=0.5, **shared),
    "xent-head": lambda **shared: MmiOptions(xent=0.5, xent_head=True, l2=0.25, **shared),
    "l2": lambda **shared: MmiOptions(l2=0.25, **shared),
    "ready-made": MmiReadyMade,
}


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("option", OPTIONS)
def test_against_enumeration_and_finite_differences(option, topology):
    blank = 1 if topology in ("modified", "selfless") else 0
    case = OPTIONS[option](size=2, topology=topology, blank=blank)
    subject = Subject(case.with_words(LINES, 1, 0.25), CPU)
    for dtype in (torch.float64, torch.float32):
        batch = Batch(subject.scores(5, 5, dtype), ["a b", "b", "", "b a b", "a"], [5, 4, 3, 2, 1])
        outcome = subject.check(batch, [1, -0.5, 0.25, 1, 2], term=oracle.term)
        assert outcome.loss[[0, 1, 4]].isfinite().all()
    if topology in ("selfless", "chain"):
        assert asrloss.gradcheck(subject.criterion(), max_entries=6)


@pytest.mark.parametrize(
    ("topology", "alignments"), [("selfless", ["101"]), ("minimal", ["011", "101", "110"])]
)
def test_the_alignments_of_a_repeat_in_three_frames(topology, alignments):
    scores = exact_randn((3, 2), 0)
    totals = [scores[range(3), list(map(int, each))].sum() for each in alignments]
    loss = CTCLoss(reduction="sum", topology=topology)(scores, [1, 1])
    assert_within(loss, -torch.stack(totals).logsumexp(0), 1e-12)


def test_the_delay_penalty_where_a_state_has_many_ways_on():
    """Eight or more go through a non-emitting node, which is no frame."""
    lines = [("a", [k, *[0] * (k % 2)], 1.0) for k in range(9)]
    subject = Subject(CtcOptions(size=9, delay=0.5).with_words(lines), CPU)
    subject.check(Batch(subject.scores(9, 2, torch.float32), ["a a", "a"], [9, 4]))


def test_a_long_delayed_transcript_in_float32():
    subject = Subject(CtcOptions(delay=0.05), CPU)
    subject.check(subject.random_batch([2000], [150], torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_long_delayed_transcript_with_optional_silence(dtype):
    """float32 would round these gains by up to 1e-4, and the scores all but cancel them."""
    subject = Subject(CtcOptions(size=2, delay=10.1).with_words(LINES, 1, 0.25), CPU)
    scores = subject.scores(600, 2, torch.float64)
    scores[:, :, 1:] -= 10.1 * (300 - torch.arange(600)).clamp_min(0)[:, None, None]
    subject.check(Batch(scores.to(dtype), ["a b a a b", "b a"], [600, 301]))


def test_a_delay_penalty_with_optional_silence_survives_masks(backend):
    case = CtcOptions(size=2, delay=0.75, prior_scale=0.5).with_words(LINES, 1, 0.25)
    criterion = Subject(case, backend).criterion(torch.float32)
    scores = exact_randn((9, 1, 3), 0).to(backend.device, torch.float32)
    outcomes = []
    for mask in (-1e3, -1e30):  # Each path must cross it, for "a" has this class.
        scores[:, :, 1] = mask
        outcomes.append(run(criterion, scores, ["b a"]))
    assert_within(outcomes[1].grad, outcomes[0].grad, 1e-5)


def test_delayed_transcripts_with_and_without_a_choice_of_lengths_share_a_batch(backend):
    lines = [*LINES, ("c", [1, 0], 1.0)]
    subject = Subject(CtcOptions(size=2, delay=0.3, from_logits=True).with_words(lines), backend)
    batch = Batch(subject.scores(8, 3, torch.float32), ["c c", "a b c", ""], [7, 8, 0])
    together = subject.check(batch)
    criterion, scores = subject.criterion(torch.float32), batch.scores.to(backend.device)
    assert torch.equal(run(criterion, scores[:, :1], ["c c"], [7]).loss, together.loss[:1])
    within = asrloss.Segments([1, 1], [2, 0], [6, 8])
    alone = [criterion(scores[start:, 1], "a b c") for start in (2, 0)]
    assert_within(criterion(scores, ["a b c"] * 2, within), torch.stack(alone).detach().cpu(), 1e-6)


@pytest.mark.parametrize("frames", [0, 1, 2])
def test_a_delay_penalty_with_optional_silence_on_the_fewest_frames(backend, frames):
    subject = Subject(CtcOptions(size=2, delay=0.3).with_words(LINES, 1, 0.25), backend)
    subject.check(Batch(subject.scores(2, 2, torch.float32), ["a", ""], [frames, frames]))


def test_a_delay_penalty_with_optional_silence_takes_linear_memory():
    lexicon = asrloss.Lexicon.from_characters("ab", silence="SIL")
    criterion = CTCLoss(delay_penalty=0.1, lexicon=lexicon)
    shape = 2, 1, criterion.num_outputs
    small, large = (asrloss.workspace_size(criterion, shape, ["ab " * n]) for n in (20, 200))
    assert large < 11 * small


def test_the_prior_follows_the_mean_softmax_of_the_segments():
    criterion = CTCLoss(num_tokens=2, prior_scale=0.5, prior_momentum=0.25, reduction="none")
    scores = exact_randn((6, 2, 3), 0)
    scores[4:, 1] = scores[0, 0, 2] = math.nan
    segments, targets = asrloss.Segments([0, 1], [0, 1], [6, 3]), [[1], [2]]
    first = copy.deepcopy(criterion).eval()(scores, targets, segments)
    with torch.no_grad():
        criterion(scores, targets, segments)
    assert_within(criterion.log_prior.exp(), [1 / 3] * 3, 1e-6)

    assert torch.equal(criterion(scores, targets, segments), first), "used, and then moved"
    mean = torch.cat([scores[1:, 0], scores[1:4, 1]]).softmax(1).mean(0)
    assert_within(criterion.log_prior.exp(), 0.75 / 3 + 0.25 * mean, 1e-6)
    before = criterion.log_prior.clone()
    criterion(scores * math.nan, targets, segments)
    assert asrloss.gradcheck(criterion)
    assert torch.equal(criterion.log_prior, before)
    assert list(criterion.state_dict()) == ["log_prior"]
    assert not CTCLoss(num_tokens=2).state_dict()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_prior_keeps_its_precision_in_a_model_of_half_precision(dtype):
    full = CTCLoss(num_tokens=99, prior_scale=0.5)
    half = torch.nn.ModuleList([copy.deepcopy(full)]).to(dtype)[0]
    for criterion in (full, half):
        criterion(exact_randn((4, 100), 0).to(dtype), [1])
    assert torch.equal(half.log_prior, full.log_prior)
    assert half.double().log_prior.dtype == torch.float64


@pytest.mark.parametrize("size", [2, 6])
def test_a_prior_of_another_size_is_refused(size):
    criterion = CTCLoss(num_tokens=3, prior_scale=0.5)
    criterion.log_prior = torch.zeros(size)
    with pytest.raises(ValueError, match=rf"log_prior.*4 values.*\({size},\)"):
        criterion(torch.zeros(4, 4), [1])


def test_alignment_and_search_see_the_prior_and_the_log_softmax_but_no_delay():
    case = CtcOptions(delay=2.0, prior_scale=3.0, from_logits=True)
    criterion, plain, logits = case.build(), Ctc().build(), exact_randn((20, 4), 0)
    scores = logits.log_softmax(1) - 3 * case.values()
    assert criterion.decode(logits) == plain.decode(scores) != plain.decode(logits)
    ours, theirs = criterion.align(logits, [1, 2, 2]), plain.align(scores, [1, 2, 2])
    assert ours.labels.tolist() == theirs.labels.tolist()
    assert ours.score == pytest.approx(theirs.score)
    assert_within(criterion.posteriors(logits, [1, 2]), plain.posteriors(scores, [1, 2]), 1e-9)


@pytest.mark.parametrize("batch_first", [False, True])
def test_logits_give_what_torch_gives_behind_a_log_softmax(batch_first):
    """Wide enough for several pieces."""
    logits = 3 * torch.randn(50, 3, 2000, generator=torch.Generator().manual_seed(0))
    arguments = torch.arange(1, 31).reshape(3, 10), [50, 20, 33], [10, 4, 0]
    leaf = logits.double().requires_grad_()
    theirs = torch.nn.functional.ctc_loss(leaf.log_softmax(2), *arguments, reduction="none")
    criterion = CTCLoss(reduction="none", from_logits=True, batch_first=batch_first)
    ours = run(criterion, logits.transpose(0, int(batch_first)).contiguous(), *arguments)
    assert_within(ours.loss, theirs.detach(), 1e-5)
    wanted = torch.autograd.grad(theirs.sum(), leaf)[0]
    assert_within(ours.grad.transpose(0, int(batch_first)), wanted, 1e-5)


@pytest.mark.parametrize("make", [masks_beside_a_path, masks_over_whole_frames])
def test_masks_do_not_round_a_boost_away(make):
    subject = Subject(MmiOptions(size=4, boost=0.5), CPU)
    scores, *rest = make(subject)
    shifted = scores.double() - scores.double().amax(2, keepdim=True)
    wanted = subject.check(Batch(shifted, *rest)).grad
    assert_within(run(subject.criterion(torch.float32), scores, *rest).grad, wanted, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("options", "masked"),
    [({"l2_regularize": 0.5}, [3]), ({"xent_regularize": 1.0, "xent_head": True}, [4, 5, 6])],
)
def test_zero_infinity_drops_a_penalty_that_masks_make_infinite(options, masked, dtype):
    criterion = LFMMILoss(num_tokens=3, reduction="none", zero_infinity=True, **options)
    scores = exact_randn((6, 2, criterion.num_outputs), 0).to(dtype)
    scores[:, 0, masked] = torch.finfo(dtype).min
    outcome = run(criterion, scores, [[1], [2]])
    assert outcome.stats.status == [Status.NOT_ALLOWED, Status.OK]
    assert (outcome.loss != 0).tolist() == outcome.grad.any((0, 2)).tolist() == [False, True]


def test_nan_in_the_cross_entropy_head_is_reported():
    subject = Subject(MmiOptions(xent=0.5, xent_head=True), CPU)
    batch = subject.batch()
    batch.scores[2, 0, -1] = math.nan
    batch.scores[2, 1, 4:] = -math.inf
    outcome = run(subject.criterion(), *batch)
    assert outcome.stats.status == [Status.NAN, Status.NOT_ALLOWED, Status.OK, Status.OK]
    assert outcome.grad[:, 0].isnan().any()
    assert not outcome.grad[:, 1].any()


def test_decoding_does_not_read_the_cross_entropy_head():
    ours, plain = MmiOptions(xent=0.5, xent_head=True).build(), Mmi().build()
    scores = exact_randn((9, 8), 0)
    assert ours.decode(scores) == plain.decode(scores[:, :4])
    spans = ours.align(scores, [1, 2]).token_spans
    assert spans == plain.align(scores[:, :4], [1, 2]).token_spans


def kaldi_total(graph, scores, leak, open_ends):
    """As chain-denominator.h derives it, state by state, for labels that are columns plus 1."""
    rows, weights = graph.arcs.values()[:, :3].numpy(), graph.scores.detach().double().exp().numpy()
    size, ends = int(rows[:, 1].max()), rows[:, 2] == -1
    (source, destination, label), chances = rows[~ends].T, weights[~ends]
    onward = chances / np.bincount(rows[:, 0], weights, size)[source]
    start = now = np.eye(1, size)[0]
    usual = np.zeros(size)
    for _ in range(100):
        usual += now / 100
        now = np.bincount(destination, now[source] * onward, size)
        now /= now.sum()
    alpha = usual if open_ends else start
    for frame in scores.exp().numpy():
        alpha = alpha + leak * alpha.sum() * usual
        alpha = np.bincount(destination, alpha[source] * chances * frame[label - 1], size)
    alpha = alpha + leak * alpha.sum() * usual
    return math.log(alpha.sum() if open_ends else alpha[rows[ends, 0]] @ weights[ends])


@pytest.mark.parametrize(("leak", "open_ends"), [(0.1, False), (0, True), (0.1, True)])
def test_the_leak_is_kaldis(leak, open_ends):
    arcs = ((0, 1, 1), (0, 2, 3), (1, 0, 2), (1, 1, 1), (1, 2, 1), (2, 1, 3), (2, 2, 2), (2, 3, -1))
    graph = to_fsa(oracle.Graph(arcs), exact_randn(8, 0))
    graph.scores = graph.scores.double().requires_grad_()
    criterion = LFMMILoss(denominator=graph, label_offset=1, leaky_hmm=leak, open_ends=open_ends)
    scores, numerators = exact_randn((6, 1, 3), 1), [k2.linear_fsa([3, 2, 3, 1, 1, 2])]
    found = criterion(scores, numerators, return_stats=True)[1].denominator
    assert_within(found, [kaldi_total(graph, scores[:, 0], leak, open_ends)], 1e-12)
    assert asrloss.gradcheck(criterion, scores, numerators, parameters=[graph.scores])


@needs_samples
def test_kaldis_graphs_for_wsj():
    text = gzip.decompress((WSJ / "wsj_lfmmi_den.txt.gz").read_bytes()).decode()
    denominator = k2.Fsa.from_openfst(text, acceptor=False)
    numerator = k2.Fsa.from_openfst((WSJ / "wsj_lfmmi_num.txt").read_text(), acceptor=False)
    options = {"label_offset": 1, "leaky_hmm": 0.1, "open_ends": True}
    criterion = LFMMILoss(denominator=denominator, **options)
    assert criterion.num_outputs == 84
    scores = exact_randn((200, 1, 84), 0) / 2
    outcome = run(criterion, scores.float(), [numerator])
    assert (outcome.stats.status, outcome.stats.fallbacks) == ([Status.OK], 0)
    assert_within(
        outcome.stats.denominator, [kaldi_total(denominator, scores[:, 0], 0.1, True)], 1e-5
    )
    wanted = asrloss.graph_score([numerator], scores, label_offset=1)
    assert_within(outcome.stats.numerator, wanted, 1e-5)
    assert_within(outcome.grad.sum(2), torch.zeros(200, 1), 1e-5)


def test_graphs_as_targets_in_every_form():
    options = {"num_tokens": 3, "reduction": "none", "boost": 0.5, "xent_regularize": 0.5}
    criterion = LFMMILoss(denominator=k2.ctc_topo(3), **options)
    scores, targets, lengths = Subject(Ctc(), CPU).batch()
    vector = k2.ctc_graph(targets)
    wanted = run(criterion, scores, targets, lengths)
    prepared = pickle.loads(pickle.dumps(criterion.prepare(vector)))
    for form in (vector, [vector[n] for n in range(4)], prepared):
        torch.testing.assert_close(run(criterion, scores, form, lengths)[:2], wanted[:2])
    assert_within(criterion(scores[:9, 0], vector[0]), wanted.loss[0], 1e-12)
    bare = LFMMILoss(denominator=k2.ctc_topo(3))
    assert bare(scores[:, :0], []) == 0
    assert_within(bare.posteriors(scores, vector), criterion.posteriors(scores, targets), 1e-12)
    assert len(bare.align(scores, vector, lengths)[0].labels) == 9
    vector.scores = exact_randn(vector.num_arcs, 0).requires_grad_()
    assert asrloss.gradcheck(
        bare, scores, vector, lengths, parameters=[vector.scores], max_entries=8
    )


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_tied_biphones_are_monophones(topology):
    case = MmiOptions(size=9, topology=topology, biphones=True)
    plain = Subject(Mmi(size=9, topology=topology), CPU)
    scores, *rest = plain.random_batch([30, 17], [9, 5])
    tied = torch.zeros(case.num_outputs, dtype=torch.int64)
    for left, column in product([None, *case.tokens], plain.case.definition.columns):
        tied[case.definition.column(left, column)] = column
    ours, theirs = case.build(), plain.case.build()
    assert_within(ours(scores[:, :, tied], *rest), theirs(scores, *rest).detach(), 1e-12)
    assert ours.decode(scores[:, :, tied]) == theirs.decode(scores)
    found = [
        asrloss.BeamDecoder(criterion, unit="token")(values[:4, 0], nbest=30)
        for criterion, values in ((ours, scores[:, :, tied]), (theirs, scores))
    ]
    assert {tuple(each.tokens) for each in found[0]} == {tuple(each.tokens) for each in found[1]}


def test_the_leak_of_a_learned_bigram_is_the_same_in_every_copy():
    subject = Subject(MmiOptions(leak=0.25), CPU)
    criterion, batch = subject.criterion(), subject.batch()
    assert_identical(run(copy.deepcopy(criterion), *batch), run(criterion, *batch))
    criterion.leaky_hmm = 0.5
    assert_identical(run(criterion, *batch), subject.but(leak=0.5).check(batch))


def test_biphones_can_be_turned_on_later():
    criterion, scores = LFMMILoss(num_tokens=2), exact_randn((5, 7), 0)
    criterion.biphones = True
    assert criterion(scores, [1, 2]) == LFMMILoss(num_tokens=2, biphones=True)(scores, [1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CTCLoss(delay_penalty=-1), "delay_penalty.*-1"),
        (lambda: CTCLoss(prior_scale=0.5), "prior_scale needs num_tokens"),
        (lambda: CTCLoss(prior_momentum=1), "prior_momentum.*1"),
        (lambda: LFMMILoss(num_tokens=2, boost=math.nan), "boost"),
        (lambda: LFMMILoss(num_tokens=2, leaky_hmm="0.1"), "leaky_hmm"),
        (lambda: LFMMILoss(num_tokens=5000, biphones=True), "biphones.*5000"),
        (lambda: LFMMILoss(denominator="den.fst"), "denominator must be an Fsa"),
        (lambda: LFMMILoss(denominator=k2.ctc_graph([[1], [2]])), "denominator must be one"),
        (lambda: LFMMILoss(denominator=k2.ctc_topo(2), label_offset=1), "denominator.*cycle"),
        (lambda: _bare()(torch.zeros(4, 3), [1]), "targets must be graphs"),
        (lambda: _bare().decode(torch.zeros(4, 3)), "to decode"),
        (lambda: _bare()(torch.zeros(4, 2, 3), k2.ctc_graph([[1], [3]])), "utterance 1: label 3"),
        (lambda: _bare()(torch.zeros(4, 2, 3), [k2.linear_fsa([1]), [1]]), "targets"),
        (lambda: _bare()(torch.zeros(4, 1, 3), k2.ctc_graph([[1]]), [4], [1]), "target_lengths"),
        (lambda: CTCLoss()(torch.zeros(4, 1, 3), _bare().prepare(k2.ctc_graph([[1]]))), "LFMMI"),
        (lambda: LFMMILoss(num_tokens=2)(torch.zeros(4, 3), k2.linear_fsa([1])), "LearnedBigram"),
        (lambda: LFMMILoss(num_tokens=2, xent_head=True)(torch.zeros(4, 3), [1]), "needs 6"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def _bare():
    return LFMMILoss(denominator=k2.ctc_topo(2))


@pytest.mark.parametrize("move", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_prepared_targets_need_the_same_ids_for_their_tokens(move):
    words, scores = {"a": [["A"]], "bee": [["B", "IY"]]}, torch.zeros(9, 2, 5)
    prepared = move(CTCLoss(lexicon=asrloss.Lexicon(words)).prepare(["a", "bee"]))
    wanted = CTCLoss()(scores, [[1], [2, 3]])
    for lexicon in (None, asrloss.Lexicon(words), asrloss.Lexicon(words, silence="SIL")):
        criterion = CTCLoss(lexicon=lexicon)
        assert criterion(scores[..., : criterion.num_outputs], prepared) == wanted
    other = asrloss.Lexicon({**words, "day": [["D"]]})
    with pytest.raises(ValueError, match=r"another lexicon: label 3 of utterance 1 is 'IY'.*'D'"):
        CTCLoss(lexicon=other)(scores, prepared)


def test_pickles_with_options_still_open():
    stored = torch.load(SAMPLES / "stored/options-1.pt", weights_only=False)
    assert len(stored["calls"]) == 3
    for criterion, targets, loss in stored["calls"]:
        scores = stored["scores"]
        if getattr(criterion, "from_logits", False):  # These logits are wider than its tokens.
            scores, criterion.from_logits = scores.log_softmax(2), False
        assert criterion(scores[..., : criterion.num_outputs], targets).item() == pytest.approx(
            loss, rel=1e-5
        )
