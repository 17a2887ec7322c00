"""What `asrloss.register` makes of its arguments."""

import re
from unittest import mock

import pytest

import asrloss
from asrloss.losses.base._registry import ADDED, look_up


def early(floor, hurry: float = 0.1, *, lexicon=None, reduction="mean"):
    return asrloss.CTCLoss(delay_penalty=floor + hurry, lexicon=lexicon, reduction=reduction)


@pytest.fixture(autouse=True)
def registry():
    with mock.patch.dict(ADDED):
        yield


def test_the_keys_are_the_arguments_that_the_trainer_does_not_set():
    asrloss.register("mine", asrloss.OTCLoss)
    defaults = {key: each["default"] for key, each in look_up("mine").keys.items()}
    assert defaults == {"self_loop_weight": 0, "bypass_weight": -10, "blank": 0}


def test_the_default_example_has_the_defaults_of_the_keys():
    asrloss.register("early", early, keys={"floor": {"default": 1.0}, "hurry": {"ge": 0}})
    assert look_up("early").examples["early"]().delay_penalty == 1.1


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("ctc", {}, "'ctc' is the name of a built-in criterion"),
        ("a.b", {}, "name must be of letters"),
        ("early", None, "'floor' needs a default"),
        ("early", {"huryr": {}}, "'huryr' is not an argument of early"),
        ("early", {"reduction": {}}, "'reduction' is not an argument of early that a config can"),
        ("early", {"hurry": {"min": 0}}, "a property of 'hurry' must be one of 'default', "),
    ],
)
def test_a_bad_registration(name, keys, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        asrloss.register(name, early, keys=keys)
    assert name not in ADDED
