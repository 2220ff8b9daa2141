from contextlib import contextmanager

import pytest

import ternd


@contextmanager
def fails_with(code, match=None):
    with pytest.raises(ternd.Error, match=match) as failure:
        yield
    assert failure.value.code == code
