import pytest

from tests.harness.synthetic import ternary_weight


@pytest.fixture(scope="session")
def matrix():
    return ternary_weight(384, 256)


@pytest.fixture(scope="session")
def weight(session, matrix):
    return session.weight(matrix)
