"""Whole networks for the tests."""

import functools

from devmem.demo import photos


@functools.cache
def photo(name):
    return photos.preprocess(photos.sample(name))
