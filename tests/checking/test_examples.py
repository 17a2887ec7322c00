"""Every registered example keeps the guarantees that need no oracle, and none is left out."""

from functools import partial

import pytest
import torch
from criteria import CASES

import asrloss
from asrloss.checking._contract import GUARANTEES
from asrloss.checking._suite import make_example, subjects
from asrloss.losses.base._registry import BUILT_IN

EXAMPLES = {title: name for name, each in BUILT_IN.items() for title in each.examples}


@pytest.mark.backends("cpu", "emulated", "cuda")
@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_keeps_the_contract(title, backend):
    """`test_check.py` adds the long batches, which take the emulator too long."""
    name, device = EXAMPLES[title], torch.device(backend.device)
    checks = dict(subjects(device, [name]))[title]
    for check in ("float32, 100 x randn", *GUARANTEES):
        if check not in BUILT_IN[name].skip.get(title, ()):
            checks[check]()
    criterion = make_example(BUILT_IN[name].examples[title]).to(device)
    assert asrloss.gradcheck(criterion, max_entries=4)


def classes_of(makers):
    return {type(make()) for make in makers}


def classes_in_examples(registration):
    return classes_of(partial(make_example, each) for each in registration.examples.values())


def test_each_registered_criterion_has_an_oracle_or_examples_of_its_own():
    with_oracle = classes_of(case.build for case in CASES.values())
    for name, registration in BUILT_IN.items():
        has_examples = list(registration.examples) != [name]
        assert has_examples or classes_in_examples(registration) <= with_oracle, name


def test_each_public_criterion_has_both():
    public = {getattr(asrloss, name) for name in asrloss.__all__ if name.endswith("Loss")}
    with_oracle = classes_of(case.build for case in CASES.values())
    assert public <= {base for kind in with_oracle for base in kind.__mro__}
    assert public <= set().union(*map(classes_in_examples, BUILT_IN.values()))
