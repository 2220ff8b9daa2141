import pytest

from tests.harness.checkpoints import write_mlx
from tests.harness.flux import SMALL, random_transformer
from tests.harness.synthetic import ternary_weight


@pytest.fixture(scope="session")
def matrix():
    return ternary_weight(384, 256)


@pytest.fixture(scope="session")
def weight(session, matrix):
    return session.weight(matrix)


@pytest.fixture(scope="session")
def small():
    return random_transformer(SMALL)


@pytest.fixture
def model(load, folder, small):
    write_mlx(folder, small)
    return load(folder.name)
