import pytest

import keras_condnets as kc
from keras_condnets.training import Recipe
from keras_condnets.training.plan import make_plan


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.epoch": 3}, "training.epoch: .*Did you mean 'epochs'"),
        ({"model.neighbourhood": 3}, "Did you mean 'neighborhood'"),
        ({"augment.Colour": 0.2}, "Did you mean 'color'"),
        ({"about.sumary": "x"}, "Did you mean 'summary'"),
        ({"test": [{"source": "x", "corp": 3}]}, "Did you mean 'crop'"),
        ({"trianing.epochs": 3}, "Did you mean 'training'"),
        ({"model.epochs": 3}, r"belongs under \[training\]"),
        ({"training.epochs": 0, "training.alpha": -1}, r"(?s)epochs.*Received: 0.*alpha.*Received: -1"),
        ({"seed.x": 1}, "seed is not a table"),
        ({"format": 3}, "format"),
        ({"training.loss": "dice"}, "Unknown classification loss 'dice'"),
        ({"model.from": "digitnet"}, "Did you mean 'digit_net'"),
        ({"model.conditional": True}, "--metadata"),
        ({"data.source": "$NOT_SET_ANYWHERE/x"}, "NOT_SET_ANYWHERE.*not set"),
    ],
)
def test_mistakes_are_named(recipe, changes, message):
    with pytest.raises(kc.InputError, match=message):
        make_plan(recipe.updated(changes))


def test_paths_are_relative_to_the_file_which_may_come_from_notepad(tmp_path):
    (tmp_path / "recipe.toml").write_bytes(b'\xef\xbb\xbf[data]\r\nsource = "patches.csv"\r\nhold_out = 4\r\n')
    data = Recipe.read(tmp_path / "recipe.toml").data
    assert (data.source, data.hold_out) == (str(tmp_path.resolve() / "patches.csv"), ("4",))


def test_a_settled_recipe_reads_back_and_settles_to_itself(recipe, tmp_path):
    settled = make_plan(recipe).recipe
    (tmp_path / "recipe.toml").write_text(settled.to_toml())
    assert make_plan(Recipe.read(tmp_path / "recipe.toml")).recipe == settled != recipe


def test_the_way_pixels_are_read_reaches_the_tests_and_the_model(recipe, stripes):
    plan = make_plan(
        recipe.updated(
            {"data.bands": [3, 1], "data.value_range": [0, 510], "test": [{"source": stripes, "where": {"site": "c"}}]}
        )
    )
    assert (plan.description.bands, plan.description.value_range) == ((3, 1), (0, 510))
    assert (plan.tests[0].image(0) == plan.splits.test.image(0)).all()


def test_a_folder_does_not_stand_in_for_an_architecture(recipe, tmp_path, monkeypatch):
    (tmp_path / "digit_net").mkdir()
    monkeypatch.chdir(tmp_path)
    assert make_plan(recipe).recipe.model.start == "digit_net"


def test_a_key_that_a_later_release_adds_leaves_a_run_the_same():
    class LaterAugment(kc.training.recipe.Augment):
        fog: float = 0

    class Later(Recipe):
        augment: LaterAugment

    content = {"data": {"source": "mnist"}, "augment": {"blur": 0.5, "noise": 0}}
    assert Later.parse(content).choices() == {"data.source": "mnist", "augment.blur": 0.5}
    assert Later.parse(content).choices() == Recipe.parse(content).choices()


def test_changes_are_left_as_the_caller_gave_them():
    changes = {"model.options": {"stages": 2}, "model.options.width": 8}
    assert Recipe.of("digits", changes).model.options == {"stages": 2, "width": 8}
    assert changes["model.options"] == {"stages": 2}
