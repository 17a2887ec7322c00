import pytest

from asrloss._arguments import check_format


def test_formats_up_to_the_present_one_are_read_and_a_later_one_asks_for_an_upgrade():
    for version in (1, 2, 3):
        check_format("graph", {"version": version}, 3)
    with pytest.raises(ValueError, match=r"graph was saved in format 4, .* up to 3; upgrade"):
        check_format("graph", {"version": 4}, 3)


@pytest.mark.parametrize(
    "state",
    [{}, (1,), None, *({"version": value} for value in (0, -1, True, 1.0, 9.5, "1", [1], None))],
    ids=repr,
)
def test_anything_else_is_damage(state):
    with pytest.raises(ValueError, match="this graph is damaged"):
        check_format("graph", state, 3)
