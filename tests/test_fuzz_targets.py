"""Keeps the fuzzers' targets in step with the code, without atheris."""

import importlib

import pytest

from fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_pass(name):
    target = importlib.import_module(f"fuzz.{name}")
    for seed in target.seeds():
        target.check(seed)
