"""The contract, for every criterion on every back end: repeatability, and being a module."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from harness import (
    assert_identical,
    assert_matches,
    assert_within,
    both_dtypes,
    cases,
    expect,
    randn,
    run,
    using_threads,
)

pytestmark = [pytest.mark.sanitized, cases()]


def _busy_batch(subject, dtype=torch.float32, seed=0):
    """Enough utterances and frames to be shared among threads."""
    lengths = [60 + 37 * n % 90 for n in range(35)]
    if subject.backend.name == "emulated":
        # Only building the graphs is shared, whatever their size. The last takes several warps.
        lengths = [*(frames // 6 for frames in lengths[:-1]), 72]
    return subject.random_batch(lengths, [frames // 4 for frames in lengths], dtype, seed)


@both_dtypes
def test_results_repeat_bitwise_across_runs_and_thread_counts(subject, dtype):
    criterion, batch = subject.criterion(dtype), _busy_batch(subject, dtype)
    upstream = torch.linspace(-1, 1, 35)
    outcomes = []
    for threads in (1, 1, 2, 3) if subject.backend.name == "cpu" else (1, 2):
        with using_threads(threads):
            outcomes.append(run(criterion, *batch, upstream=upstream))
    for outcome in outcomes[1:]:
        assert_identical(outcome, outcomes[0])


def test_state_dict(subject):
    source, batch = subject.criterion(), subject.batch()
    stored = io.BytesIO()
    torch.save(source.state_dict(), stored)
    target = subject.criterion()
    for parameter in target.parameters():
        torch.nn.init.zeros_(parameter)
    run(target, *batch)  # Whatever this caches must not outlive the load.
    target.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    assert_identical(run(target, *batch), run(source, *batch))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_equal_and_independent(subject, clone):
    subject = subject.with_words([("a", [0, 1], 1.0), ("a", [1], 0.5)], 2)
    criterion, batch = subject.criterion(), subject.batch()._replace(targets=["a a", "a", "a", "a"])
    unused = clone(criterion)
    outcome = run(criterion, *batch)
    used = clone(criterion)
    for parameter in criterion.parameters():
        torch.nn.init.zeros_(parameter)
    del criterion
    assert_identical(run(unused, *batch), outcome)
    assert_identical(run(used, *batch), outcome)


def test_to_another_dtype_after_use(subject):
    criterion = subject.criterion(torch.float32)
    for dtype in (torch.float32, torch.float64, torch.float32):
        batch = subject.batch(dtype)
        assert_matches(run(criterion.to(dtype), *batch), expect(subject.case, batch))


@both_dtypes
def test_the_scores_set_the_precision_whatever_the_parameters_have(subject, dtype):
    other = torch.float64 if dtype == torch.float32 else torch.float32
    batch = subject.batch(dtype)
    outcome = run(subject.criterion(other), *batch)
    assert outcome.loss.dtype == outcome.grad.dtype == dtype
    assert_matches(outcome._replace(loss=outcome.loss.float()), expect(subject.case, batch))


@both_dtypes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_the_loss_is_the_same(subject, dtype, mode):
    criterion, batch = subject.criterion(dtype), subject.batch(dtype)
    with mode():
        loss = criterion(*batch)
    assert not loss.requires_grad
    # Second, so that training after a validation pass is covered too.
    outcome = run(criterion, *batch)
    assert torch.equal(loss.cpu(), outcome.loss)
    assert_matches(outcome, expect(subject.case, batch))


@both_dtypes
def test_two_forwards_before_one_backward(subject, dtype):
    criterion = subject.criterion(dtype)
    batches = [subject.batch(dtype), subject.batch(dtype, seed=1).pick([3, 1, 0])]
    alone = [run(criterion, *batch) for batch in batches]
    losses = [criterion(scores.requires_grad_(), *rest).sum() for scores, *rest in batches]
    sum(losses).backward()
    for batch, outcome in zip(batches, alone, strict=True):
        assert torch.equal(batch.scores.grad.cpu(), outcome.grad)
    for parameter in criterion.parameters():
        assert_within(parameter.grad, alone[0].parameter_grad + alone[1].parameter_grad, 1e-5)


@both_dtypes
def test_backward_twice_through_a_retained_graph(subject, dtype):
    criterion, batch = subject.criterion(dtype), subject.batch(dtype)
    leaves = [batch.scores.requires_grad_(), *criterion.parameters()]
    loss = criterion(*batch).sum()
    first = torch.autograd.grad(4 * loss, leaves, retain_graph=True)
    wanted = [grad / 4 for grad in first]
    for grad in first:
        grad.zero_()  # As an optimiser may: the gradient is the caller's own.
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), wanted)


def test_calls_from_several_threads(subject):
    batches = [_busy_batch(subject, seed=seed).pick(list(range(5 + seed))) for seed in range(4)]
    alone = [run(subject.criterion(torch.float32), *batch) for batch in batches]
    criterion = subject.criterion(torch.float32)  # Unused, so the threads race to prepare it.
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda batch: run(criterion, *batch), batches * 3))
    for outcome, wanted in zip(together, alone * 3, strict=True):
        assert_identical(outcome, wanted)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@using_threads(2)
def test_a_forked_child_does_not_hang(case):
    """The parent has used its threads, and the calls are large enough for torch to want them."""

    def results(case, frames, copies):
        scores = randn(frames, copies, case.num_outputs)
        outcome = run(case.build(reduction="none"), scores, [list(case.tokens[:3]) * 2] * copies)
        return outcome.loss.tolist(), float(outcome.grad.abs().max())

    many_tokens = case if case.num_outputs > 8 or hasattr(case, "order") else replace(case, size=50)
    calls = (case, 300, 32), (many_tokens, 30, 2)
    wanted = [results(*call) for call in calls]
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    child = context.Process(target=lambda: sender.send([results(*call) for call in calls]))
    child.start()
    sender.close()
    try:
        assert receiver.poll(120), "the child hangs"
        assert receiver.recv() == wanted
    finally:
        child.kill()
        child.join()
