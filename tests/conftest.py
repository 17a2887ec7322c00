"""Fixtures that spread a test over every back end, and over every criterion."""

import pytest

pytest.register_assert_rewrite("criteria", "harness")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        from asrloss import build_info

        metafunc.parametrize("backend", build_info()["instruction_sets"], indirect=True)


@pytest.fixture
def backend(request):
    """Runs the test once on each instruction set of this machine."""
    from harness import Backend

    from asrloss.engine._runtime import use_instruction_set

    with use_instruction_set(request.param):
        yield Backend("cpu", "cpu")


@pytest.fixture
def subject(case, backend):
    """A criterion on a back end. `harness.cases()` supplies the criteria."""
    from harness import Subject

    return Subject(case, backend)
