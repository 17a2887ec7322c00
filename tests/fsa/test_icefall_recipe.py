"""The steps of an icefall recipe, from the lexicon's file to rescored word sequences."""

import io
import math

import pytest
import torch

import asrloss.fsa as k2

TOKENS = k2.SymbolTable.from_str("<blk> 0\na 1\nb 2\n#0 3\n#1 4")
WORDS = k2.SymbolTable.from_str("<eps> 0\nA 1\nAB 2\nB 3\n#0 4")
LEXICON = "0 0 3 4;0 1 1 1;1 0 4 0;0 2 1 2;2 0 2 0;0 0 2 3;0 3 -1 -1;3"
# After A the model knows only B; every other word backs off.
GRAMMAR = "0 1 1 1 1.0;0 0 2 2 2.5;0 0 3 3 1.5;1 0 3 3 0.25;1 0 4 0 0.5;0"


def saved_and_loaded(fsa):
    file = io.BytesIO()
    torch.save(fsa.as_dict(), file)
    return k2.Fsa.from_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def decoding_graph():
    lexicon = saved_and_loaded(k2.Fsa.from_str(LEXICON.replace(";", "\n"), acceptor=False))
    grammar = k2.Fsa.from_openfst(GRAMMAR.replace(";", "\n"), acceptor=False)
    grammar.lm_scores = grammar.scores.clone()
    graph = k2.connect(k2.compose(k2.arc_sort(lexicon), k2.arc_sort(grammar)))
    graph = k2.connect(k2.determinize(graph))
    graph.labels[graph.labels >= TOKENS["#0"]] = 0
    graph.__dict__["_properties"] = None
    graph.aux_labels.values[graph.aux_labels.values >= WORDS["#0"]] = 0
    graph = k2.connect(k2.remove_epsilon(graph))
    graph.aux_labels = graph.aux_labels.remove_values_eq(0)
    graph = k2.compose(k2.ctc_topo(2), k2.arc_sort(graph), inner_labels="tokens")
    return saved_and_loaded(k2.arc_sort(k2.connect(graph)))


def texts(paths):
    words = paths.aux_labels.remove_values_leq(0)
    shape = paths.arcs.shape().compose(words.shape).remove_axis(1).remove_axis(1)
    return [" ".join(WORDS[i] for i in row) for row in k2.RaggedTensor(shape, words.values)]


def test_decoding():
    frames = torch.tensor([[1, 1, 2, 0], [2, 0, 1, 1]])
    log_probs = torch.nn.functional.one_hot(frames).float().log()
    segments = torch.tensor([[0, 0, 4], [1, 0, 4]], dtype=torch.int32)
    graph = k2.create_fsa_vec([decoding_graph().to("cpu")])
    lattice = k2.intersect_dense_pruned(graph, k2.DenseFsaVec(log_probs, segments), 20, 8, 1, 100)
    best = k2.shortest_path(lattice, use_double_scores=True)
    assert texts(best) == ["A B", "B A"]
    lm_scores = k2.RaggedTensor(best.arcs.shape().remove_axis(1), best.lm_scores).sum()
    assert lm_scores.tolist() == pytest.approx([-1.25, -3])

    paths = k2.random_paths(lattice, use_double_scores=True, num_paths=50)
    words = lattice.aux_labels.index(paths).remove_axis(2).remove_values_leq(0)
    words, _, kept = words.unique(need_num_repeats=False, need_new2old_indexes=True)
    assert [sorted(group) for group in words.tolist()] == [[[1, 3], [2]], [[3, 1]]]
    paths, _ = paths.index(kept, axis=1, need_value_indexes=False)
    owners, paths = paths.shape.get_layer(0), paths.remove_axis(0)
    nbest = k2.linear_fsa(k2.ragged.index(lattice.labels.contiguous(), paths).remove_values_eq(-1))
    nbest.aux_labels, _ = lattice.aux_labels.index(indexes=paths.values, axis=0)
    lengths = k2.RaggedTensor(owners, -words.shape.row_splits(2).diff())
    assert texts(k2.index_fsa(nbest, lengths.argmax())) == ["AB", "B A"]


def test_a_learned_bigram():
    bigram = k2.Fsa.from_str("0 1 1\n0 2 -1\n1 1 1\n1 2 -1\n2")
    weights = torch.nn.Parameter(torch.zeros(4))
    bigram.set_scores_stochastic_(weights)
    path = k2.intersect(bigram.to("cpu"), k2.linear_fsa([[1, 1, 1]]))
    total = path.get_tot_scores(use_double_scores=True, log_semiring=True)
    total.backward()
    assert total.item() == pytest.approx(4 * math.log(0.5))
    assert weights.grad.tolist() == pytest.approx([0.5, -0.5, 0.5, -0.5])
