import functools

import pytest

from tests.support import tiny_plain


@pytest.fixture(scope="session")
def plain_checkpoint(tmp_path_factory, checkpoint):
    """The tiny checkpoint that a function of `tiny_plain` or `tiny` builds, by its name."""

    @functools.cache
    def build(name):
        if hasattr(tiny_plain, name):
            return getattr(tiny_plain, name)(tmp_path_factory.mktemp(name))
        return checkpoint(name)

    return build
