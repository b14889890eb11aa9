"""The zoo's entries as parameters of tests."""

import pytest

import keras_condnets as kc


def marks_of(name, quick=None):
    """With `quick`, every other entry is left to the slow tests."""
    is_slow = quick is not None and name not in quick
    return [pytest.mark.slow] * is_slow + [pytest.mark.huggingface] * ("fetches" in kc.zoo.card(name))


def entries(quick=None, only=None):
    return [pytest.param(name, marks=marks_of(name, quick)) for name in filter(only, kc.zoo.list_models())]
