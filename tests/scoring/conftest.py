from functools import cache

import pytest

from testing.planted import Planted, fit_detector


@pytest.fixture(scope="package")
def detectors(tmp_path_factory):
    """The planted model's detector, for a way of reading."""
    return cache(lambda read: fit_detector(Planted(read), tmp_path_factory.mktemp(read)))
