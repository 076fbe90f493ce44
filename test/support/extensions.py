"""Keeps what a test defines or registers from the tests after it."""

from unittest import mock

import pytest

from fusermlir.backend_nvptx.emitter.elements import spelling
from fusermlir.scalars.cuda_helpers import HELPERS
from fusermlir.scalars.functions import FUNCTIONS


@pytest.fixture(autouse=True)
def own_functions():
    with mock.patch.dict(FUNCTIONS), mock.patch.dict(HELPERS):
        yield
    spelling.cache_clear()
