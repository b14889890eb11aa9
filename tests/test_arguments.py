"""Wrong types, absurd sizes and deep nesting end in a message, before any data is read."""

import functools

import numpy as np
import pytest
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets_cli.main import app
from tests.tuning.conftest import tiny  # noqa: F401

DEEP = functools.reduce(lambda inner, _: {"a": inner}, range(5000), {})


@pytest.mark.parametrize("function", [kc.train, kc.tuning.tune, kc.tuning.compare])
@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "Expected `recipe` as .* Received: None"),
        (42, {}, "Expected `recipe` as .* Received: 42"),
        (np.zeros((2, 4, 4)), {}, "Expected `recipe` as .*ndarray"),
        ("a.csv", {"out": None}, "Expected `out` as a path"),
        ("a.csv", {"out": ""}, "Expected `out` as a path"),
        ("a.csv", {"overwrite": "no"}, "Expected `overwrite` as True or False"),
        ("a.csv", {"changes": "x"}, "Expected `changes` as a dict"),
        ("a.csv", {"changes": {3: 4}}, "Expected a key such as"),
        ("a.csv", {"changes": {"model..from": "unet"}}, "Expected a key such as"),
        ("a.csv", {"changes": {"model.options": DEEP}}, "nested too deeply"),
        ("a.csv", {"changes": {"model.options" + ".a" * 5000: 1}}, "nested too deeply"),
        ("a.csv", {"changes": {"model.options.widths": object()}}, "only values that TOML can hold"),
    ],
)
def test_a_wrong_argument_is_named(function, source, options, message, tmp_path):
    with pytest.raises(kc.InputError, match=message):
        function(source, **{"out": tmp_path / "out"} | options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("value", [10**9, 0, "5", 2.5, True])
def test_seeds_and_trials_are_whole_numbers_within_reason(value, tmp_path):
    for function, name in ((kc.tuning.tune, "trials"), (kc.tuning.compare, "seeds")):
        with pytest.raises(kc.InputError, match=f"Expected `{name}` as a whole number from 1 to"):
            function("a.csv", tmp_path, **{name: value})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"seeds": 10**9}, "search.seeds: .* less than"),
        ({"alpha": list(range(1000)), "learning_rate": list(range(1, 1000))}, "at most 100,000 combinations"),
    ],
)
def test_an_absurd_search_is_refused(tiny, table, message):  # noqa: F811
    with pytest.raises(kc.InputError, match=message):
        kc.tuning.HyperModel(tiny | {"search": table})


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 10**5, "a = " + "{a = " * 10**5, "a" + ".a" * 10**5 + " = 1", f"[model.options{'.a' * 900}]"],
    ids=["lists", "tables", "key", "header"],
)
def test_deeply_nested_toml_is_refused(text, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(kc.InputError, match=r"a\.toml: .*nested too deeply"):
        kc.train(tmp_path / "a.toml", tmp_path / "run")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("seed", "expected KEY=VALUE"),
        ("=3", "expected KEY=VALUE"),
        ("seed=1\nother=2", "seed: Input should be a valid integer"),
        ("seed.a=1", "seed is not a table"),
        ("training=3", "training: Input should be"),
        pytest.param("seed=" + "9" * 5000, "seed: ", id="long"),
        pytest.param("seed=" + "[" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_nonsense_in_set_is_a_short_message(setting, message, tmp_path):
    result = CliRunner().invoke(app, ["train", "a.csv", "--out", tmp_path, "--set", setting], catch_exceptions=False)
    assert result.exit_code
    assert message in result.stderr
    assert len(result.stderr) < 500


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(MemoryError, 1, "Error: Out of memory.\n"), (KeyboardInterrupt, 130, "Interrupted.\n")],
)
def test_a_command_ends_cleanly(error, status, message, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(kc, "train", fail)
    result = CliRunner().invoke(app, ["train", "a.csv", "--out", "run"], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (status, message)
