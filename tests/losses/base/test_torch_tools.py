"""Criteria with checkpointing, a GradScaler, the compiler and loader workers."""

import pytest
import torch
from criteria import CASES
from harness import CPU, Subject, cases
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import asrloss

# One case of each class of criterion: compiling is slow.
KINDS = list({type(case.build()): case for case in CASES.values()}.values())


def gradients(case, wrap):
    """The loss and every gradient of a step that `wrap` changes, with a new criterion."""
    subject = Subject(case, CPU)
    criterion, (logits, *arguments) = subject.criterion(reduction="sum"), subject.batch()

    def step(logits):
        return 2 * criterion(logits.log_softmax(-1), *arguments)

    torch.manual_seed(0)
    loss = wrap(step)(logits.requires_grad_())
    loss.backward()
    return loss.detach(), logits.grad, [parameter.grad for parameter in criterion.parameters()]


@cases(lambda case: case in KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, reentrant):
    found = gradients(case, lambda step: lambda x: checkpoint(step, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradients(case, lambda step: step), rtol=0, atol=0)


@cases(lambda case: case in KINDS)
def test_a_compiled_step(case):
    torch.compiler.reset()
    found = gradients(case, lambda step: torch.compile(step, backend="aot_eager", dynamic=True))
    torch.testing.assert_close(found, gradients(case, lambda step: step))


@pytest.mark.parametrize("kind", [asrloss.CTCLoss, asrloss.ASGLoss, asrloss.LFMMILoss])
def test_autocast_with_a_grad_scaler(kind):
    def update(scale, half=True, poison=0.0):
        """What one step adds to the parameters, and the scale after it."""
        torch.manual_seed(0)
        criterion = kind(num_tokens=3, reduction="frame", zero_infinity=True)
        model = torch.nn.Linear(4, criterion.num_outputs)
        parameters = [*model.parameters(), *criterion.parameters()]
        before = torch.nn.utils.parameters_to_vector(parameters)
        optimizer, scaler = torch.optim.SGD(parameters, lr=1), torch.amp.GradScaler("cpu", scale)
        features = torch.randn(8, 3, 4)
        features[0, 0] += poison
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = criterion(model(features), [[1, 2], [2], [1, 2, 1]], [8, 6, 2])  # One too short.
        assert loss.dtype == torch.float32
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return torch.nn.utils.parameters_to_vector(parameters) - before, scaler.get_scale()

    step, scale = update(1024.0)
    assert scale == 1024
    assert step.abs().max() > 0.05
    torch.testing.assert_close(step, update(1.0, half=False)[0], rtol=0, atol=2e-3)
    for start, poison in [(2.0**40, 0.0), (1024.0, torch.nan)]:
        step, scale = update(start, poison=poison)
        assert (step.any(), scale) == (False, start / 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_targets_from_a_loader_worker_meet_the_present_weights(method):
    lexicon = asrloss.Lexicon({"a": [["A"], ["E"]], "be": [["B", "E"]]}, silence="SIL")
    criterion, texts = asrloss.LFMMILoss(lexicon=lexicon), ["a be", "be", "", "be a a"]
    scores = torch.randn(12, 2, 5, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(
        texts, 2, num_workers=1, collate_fn=criterion.prepare, multiprocessing_context=method
    )
    optimizer = torch.optim.SGD(criterion.parameters(), lr=1)
    for prepared, batch in zip(loader, (texts[:2], texts[2:]), strict=True):
        loss = criterion(scores, prepared)
        assert loss == criterion(scores, batch)
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    "call",
    [
        lambda scores: asrloss.ctc_loss(scores, [[1, 2], [3]], reduction="none"),
        lambda scores: asrloss.CTCLoss(reduction="none", from_logits=True)(scores, [[1], [2]]),
        lambda scores: asrloss.LFMMILoss(num_tokens=3, reduction="none")(scores, [[1], [2]]),
        lambda scores: asrloss.graph_score(asrloss.fsa.ctc_topo(3), scores),
    ],
    ids=["ctc", "logits", "lfmmi", "graph"],
)
def test_transforms_are_refused_by_name(call):
    scores = torch.zeros(6, 2, 4)
    for transformed in (
        lambda: torch.func.grad(lambda x: call(x).sum())(scores),
        lambda: torch.func.vmap(call)(scores[None]),
        lambda: torch.func.jacrev(call)(scores),
        lambda: torch.func.jvp(call, (scores,), (scores,)),
        lambda: torch.autograd.functional.jacobian(call, scores, vectorize=True),
    ):
        with pytest.raises(RuntimeError, match=r"asrloss does not work under torch\.func"):
            transformed()
