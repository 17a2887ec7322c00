"""`Projected` gives the loss of the scores that it stands for, without making them."""

import copy
import math

import pytest
import torch
from harness import randn
from torch import nn
from torch.autograd.gradcheck import GradcheckError
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import asrloss
from asrloss import CTCLoss, Projected, Segments, Status
from asrloss.engine import _projected_frames, _spares, _tiles

pytestmark = pytest.mark.sanitized

TARGETS, LENGTHS = [[1, 2, 2, 30], [], [36, 3], [5]], [14, 4, 11, 9]
WEIGHTS = torch.tensor([1.0, -0.5, 2.0, 0.25])
LEXICON = asrloss.Lexicon({"a": [["x", "y"], ["z"]], "b": [["y"]]}, silence="sil")
CALLS = {
    "plain": ({}, TARGETS, LENGTHS),
    "blank last": ({"blank": 36}, [[0, 35], [], [3, 3], [5]], LENGTHS),
    "chain": ({"topology": "chain"}, [[1, 2], [18], [3, 3], [5]], LENGTHS),
    "modified": ({"topology": "modified", "from_logits": True}, TARGETS, LENGTHS),
    "delay and prior": (
        {"delay_penalty": 0.1, "prior_scale": 0.5, "num_tokens": 36},
        TARGETS,
        None,
    ),
    "segments": ({}, TARGETS, Segments([2, 0, 2, 2], [1, 3, 0, 9], [12, 2, 8, 5])),
    "lexicon": ({"lexicon": LEXICON}, ["a b", "", "b a a", "a"], LENGTHS),
}


class Head(nn.Module):
    def __init__(self, classes=37, bias=True, scale=1):
        super().__init__()
        self.hidden, self.layer = nn.Parameter(scale * randn(15, 4, 8)), nn.Linear(8, classes, bias)

    def forward(self):
        return Projected(1 * self.hidden, self.layer)

    def scores(self):
        return self.layer(self.hidden).log_softmax(2)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(_projected_frames, "_KEPT_BYTES", 0)
    monkeypatch.setattr(_tiles, "_LEAST_ROWS", 7)
    monkeypatch.setattr(_tiles, "_MODEST_WIDTH", 0)
    monkeypatch.setattr(_tiles, "_CPU_ELEMENTS", 100)


def outcome(head, loss, weights=WEIGHTS):
    leaves = [p for p in head.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(loss, leaves, weights.to(loss))
    return [x.detach().cpu().double() for x in (loss, *gradients)]


def assert_near(found, expected, tolerance):
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine - theirs).abs().max() <= tolerance * theirs.abs().max()


def each_loss(scores, targets=TARGETS, lengths=LENGTHS, **options):
    return CTCLoss(reduction="none", **options)(scores, targets, lengths)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("batch_first", [False, True])
def test_against_the_scores_in_float64(name, batch_first, backend):
    options, targets, lengths = CALLS[name]
    ours = CTCLoss(reduction="none", batch_first=batch_first, **options).to(backend.device)
    theirs = CTCLoss(reduction="none", **options)
    head = Head(ours.num_outputs or 37 + (name == "chain")).to(backend.device)
    wide = copy.deepcopy(head).cpu().double()
    for _ in range(2):  # The second call has the prior of the first.
        hidden = head.hidden.transpose(0, 1) if batch_first else head.hidden
        found = outcome(head, ours(Projected(hidden, head.layer), targets, lengths))
        assert_near(found, outcome(wide, theirs(wide.scores(), targets, lengths)), 2e-6)


@pytest.mark.parametrize("scale", [1, 30])
def test_float64_against_torch(scale):
    head, labels = Head(scale=scale).double(), torch.tensor([k for y in TARGETS for k in y])
    theirs = nn.CTCLoss(reduction="none")(head.scores(), labels, LENGTHS, [*map(len, TARGETS)])
    assert_near(outcome(head, each_loss(head())), outcome(head, theirs), 1e-12)


def test_no_tensor_is_as_large_as_the_scores():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    head = Head(1000)
    with Largest() as largest:
        each_loss(head(), prior_scale=0.5, num_tokens=999).sum().backward()
    assert largest.size == head.layer.weight.nbytes < head.scores().nbytes / 7


def test_nan_in_the_padding_adds_nothing_and_elsewhere_shows(backend):
    head = Head().to(backend.device)
    clean = outcome(head, each_loss(head()))
    head.hidden.data[4:, 1] = math.nan
    assert_close(outcome(head, each_loss(head())), clean)
    head.hidden.data[3, 2] = math.nan
    loss, stats = CTCLoss(reduction="none")(head(), TARGETS, LENGTHS, return_stats=True)
    assert stats.status == [Status.OK, Status.OK, Status.NAN, Status.OK]
    assert_close(outcome(head, loss)[1][:, [0, 1, 3]], clean[1][:, [0, 1, 3]])


def test_nan_in_a_class_that_no_transcript_has_shows(backend):
    head = Head().to(backend.device)
    head.layer.weight.data[20, 0] = math.nan
    assert each_loss(head()).isnan().all()


def test_an_utterance_with_no_path_gives_no_gradient(backend):
    head, lengths = Head().to(backend.device), [4, 4, 11, 9]
    found = outcome(head, each_loss(head(), lengths=lengths, zero_infinity=True))
    expected = outcome(head, each_loss(head.scores(), lengths=lengths, zero_infinity=True))
    assert found[0][0] == 0 and not found[1][:, 0].any()
    assert_near(found, expected, 2e-6)


@pytest.mark.backends("cpu", "cuda")
def test_autocast_is_as_accurate_as_on_the_scores(backend):
    head = Head().to(backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        projected, logits = head(), head.layer(head.hidden)
    found = outcome(head, each_loss(projected))
    expected = outcome(head, each_loss(logits.float().log_softmax(2)))
    assert_near(found[:1], expected[:1], 1e-6)
    assert_near(found[1:], expected[1:], 2**-7)


def test_it_keeps_the_no_grad_of_where_it_was_made():
    head = Head()
    with torch.no_grad():
        projected = Projected(head.hidden, head.layer)
    assert not each_loss(projected).requires_grad
    assert not asrloss.ASGLoss(36).requires_grad_(False)(projected, [[1]] * 4).requires_grad


@pytest.mark.parametrize("frozen", ["hidden", "layer.weight", "layer.bias", None])
def test_frozen_parts_and_a_layer_without_a_bias(frozen):
    head = Head(bias=frozen is not None)
    if frozen:
        head.get_parameter(frozen).requires_grad_(False)
    assert_near(outcome(head, each_loss(head())), outcome(head, each_loss(head.scores())), 2e-6)


def test_repeats_and_checkpoints_give_the_same_bits():
    head = Head()
    first, loss = outcome(head, each_loss(head())), each_loss(head())
    torch.autograd.grad(loss.sum(), head.hidden, retain_graph=True)
    again = checkpoint(lambda: each_loss(head()), use_reentrant=False)
    for each in (loss, again):
        assert_close(outcome(head, each), first, atol=0, rtol=0)


def test_logits_that_are_kept_give_the_same_bits_in_each_backward_pass(monkeypatch):
    head = Head()
    expected = outcome(head, each_loss(head()))
    monkeypatch.setattr(_projected_frames, "_KEPT_BYTES", 4 * 37 * sum(LENGTHS))
    loss = each_loss(head())
    monkeypatch.delattr(torch, "addmm")
    torch.autograd.grad(loss.sum(), head.hidden, retain_graph=True)
    assert_close(outcome(head, loss), expected, atol=0, rtol=0)


def test_kept_logits_reuse_memory_only_when_no_graph_needs_it(monkeypatch):
    head, other = Head(), Head()
    other.hidden.data.neg_()
    expected = outcome(head, each_loss(head()))
    monkeypatch.setattr(_projected_frames, "_KEPT_BYTES", 2**20)
    monkeypatch.setattr(_spares, "_spares", spares := [])
    monkeypatch.setattr(_spares, "_MOST_BYTES", 3 * (4 * 37 * 7 + 64))  # three tiles
    outcome(other, each_loss(other()))
    assert len(spares) == 3
    loss = each_loss(head())
    assert not spares
    for _ in range(2):
        outcome(other, each_loss(other()))
    assert_close(outcome(head, loss), expected, atol=0, rtol=0)
    assert spares
    monkeypatch.setattr(_projected_frames.kernels, "budget", 0)  # to be restored
    asrloss.set_workspace_budget(2**20)
    assert not spares


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs selective checkpoints")
def test_a_selective_checkpoint_whose_spares_another_call_has_taken(monkeypatch):
    monkeypatch.setattr(_projected_frames, "_KEPT_BYTES", 2**20)
    monkeypatch.setattr(_spares, "_spares", spares := [])
    head = Head()
    expected = outcome(head, each_loss(head()))
    pair = torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])
    loss = checkpoint(lambda: each_loss(head()), use_reentrant=False, context_fn=lambda: pair)
    other = each_loss(head())
    assert not spares
    for each in (loss, other):
        assert_close(outcome(head, each), expected, atol=0, rtol=0)


def test_inference_mode_records_nothing_even_with_gradients_enabled():
    head = Head()
    with torch.inference_mode(), torch.enable_grad():
        loss = each_loss(head())
    assert not loss.requires_grad
    assert torch.equal(loss, each_loss(head()))


def test_a_compiled_module_may_return_it():
    head = Head()
    loss = torch.compile(lambda: each_loss(head()), backend="eager")()
    assert_close(outcome(head, loss), outcome(head, each_loss(head())))


def test_a_layer_that_changes_before_the_backward_pass_is_an_error():
    head = Head()
    loss = each_loss(head()).sum()
    with torch.no_grad():
        head.layer.weight += 1
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@pytest.mark.parametrize(
    "make",
    [
        lambda: asrloss.LFMMILoss(num_tokens=36, reduction="none"),
        lambda: asrloss.STCLoss(0.5, reduction="none"),
        lambda: asrloss.DurationCRFLoss(37, 14, reduction="none"),
        lambda: asrloss.MinimumRiskLoss(CTCLoss(), reduction="none"),
    ],
)
def test_other_criteria_take_it(make):
    head, criterion, found = Head(), make(), []
    for scores in (head(), head.scores()):
        torch.manual_seed(0)
        found.append(outcome(head, criterion(scores, [[1, 2], [3], [4, 5], [6]], LENGTHS)))
    assert_close(*found)


def test_other_calls_take_it():
    head, criterion = Head(), CTCLoss()
    for call in (
        lambda scores: criterion.decode(scores, LENGTHS),
        lambda scores: criterion.posteriors(scores, TARGETS, LENGTHS).tolist(),
        lambda scores: [each.score for each in criterion.align(scores, TARGETS, LENGTHS)],
        lambda scores: [each[0].tokens for each in asrloss.BeamDecoder(criterion)(scores)],
    ):
        assert call(head()) == call(head.scores())
    one = Projected(head.hidden[:, 0], head.layer)
    assert_close(asrloss.ctc_loss(one, [1, 2]), asrloss.ctc_loss(head.scores()[:, 0], [1, 2]))
    assert each_loss(Projected(head.hidden[:, :0], head.layer), [], []).shape == (0,)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_look_without_grad_leaves_the_scores_their_gradient(mode):
    class Peeking(asrloss.Criterion):
        def graphs(self, frames, targets):
            with mode():
                assert frames.scores.shape == (15, 4, 37)
            yield -1, [asrloss.fsa.ctc_graph([target]) for target in targets]

    head = Head()
    found = outcome(head, Peeking("none")(head(), TARGETS, LENGTHS))
    assert_near(found, outcome(head, each_loss(head.scores())), 2e-6)
    with mode():
        assert_close(Peeking("none")(head(), TARGETS, LENGTHS).double(), found[0])


def test_gradcheck_takes_it(monkeypatch):
    call = CTCLoss(), Head(classes=4)(), [[1, 2], [], [3], [3, 3]], LENGTHS
    assert asrloss.gradcheck(*call, max_entries=4)
    backward = _tiles.TiledLayer.backward
    monkeypatch.setattr(_tiles.TiledLayer, "backward", lambda *x: [2 * g for g in backward(*x)])
    with pytest.raises(GradcheckError, match=r"at layer\."):
        asrloss.gradcheck(*call, max_entries=4)


def test_bad_arguments():
    hidden, layer = torch.zeros(5, 2, 8), nn.Linear(8, 4)
    with pytest.raises(ValueError, match=r"layer's 8 inputs as H, not of shape \(5, 2, 7\)"):
        Projected(hidden[..., 1:], layer)
    with pytest.raises(TypeError, match=r"the layer is torch\.float32, but its input is"):
        Projected(hidden.double(), layer)
    with pytest.raises(TypeError, match=r"layer must be a torch\.nn\.Linear"):
        Projected(hidden, nn.Sequential(layer))
    with pytest.raises(ValueError, match=r"scores has 2 sequences \(its shape is \(5, 2, 4\)"):
        each_loss(Projected(hidden, layer), [[1]] * 5, [2] * 5)
    with pytest.raises(ValueError, match="scores has 4 classes"):
        each_loss(Projected(hidden, layer), [[1], [1]], None, num_tokens=5)
    with pytest.raises(ValueError, match="label 4 is out of range"):
        each_loss(Projected(hidden, layer), [[1], [4]], None)
