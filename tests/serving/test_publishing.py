import json
import shutil

import keras
import numpy as np
import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.models.graph import round_kernels
from keras_condnets.storage import sha256
from keras_condnets.training import Recipe
from keras_condnets_cli.main import app

FILES = ["README.md", "card.json", "model.keras", "recipe.toml", "seen_images.npy"]


@pytest.fixture
def run(tmp_path):
    folder = shutil.copytree(kc.zoo.locate("digits_plain"), tmp_path / "run")
    (folder / "logs").mkdir()
    return folder


def edit(run, recipe=None, /, **card):
    (run / "recipe.toml").write_text(Recipe.read(run / "recipe.toml").updated(recipe or {}).to_toml())
    (run / "card.json").write_text(json.dumps(kc.zoo.card(run) | card))


def test_a_published_run_loads_and_its_card_can_be_read(run, tmp_path):
    edit(run, about={})
    result = CliRunner().invoke(app, ["publish", str(run), str(entry := tmp_path / "mine"), "--terms", "CC BY 4.0"])
    assert "still lacks --summary, --intended-use, --limits, --credit." in result.output
    assert sorted(path.name for path in entry.iterdir()) == FILES
    card, image = kc.zoo.card(entry), np.ones((1, 28, 28, 3))
    assert card["sha256"] == {file: sha256(entry / file) for file in ("model.keras", "recipe.toml")}
    assert card["name"] == "mine"
    assert card["about"] == Recipe.read(entry / "recipe.toml").about == {"terms": "CC BY 4.0"}
    np.testing.assert_array_equal(kc.zoo.load(entry)(image), kc.zoo.load(run)(image))
    page = (entry / "README.md").read_text()
    assert f"| test | mnist_m | no | {100 * card['scores']['mnist_m']['accuracy']:.1f} |" in page
    assert "## Terms\n\nCC BY 4.0\n" in page
    assert sha256(entry / "model.keras") in page


def test_a_twin_on_the_same_data_puts_its_scores_on_the_card(run, tmp_path):
    edit(run, {"model.from": "/home/alice/secret/start.keras"})
    entry = kc.serving.publish("digits_nsl", tmp_path / "entry", twin=run)
    card, plain = kc.zoo.card(entry), kc.zoo.card("digits_plain")
    assert card["twin"]["changes"] == {"model.from": "$DATA/start.keras", "model.neighborhood": None}
    scores = (100 * one["scores"]["mnist_m"]["accuracy"] for one in (card, plain))
    assert "| mnist_m | {:.1f} | {:.1f} |".format(*scores) in (entry / "README.md").read_text()
    with pytest.raises(kc.InputError, match="other data"):
        kc.serving.publish("vessels_nsl", tmp_path / "other", twin=run)
    assert not (tmp_path / "other").exists()


def test_no_local_path_or_credential_is_published(run, tmp_path):
    locations = {
        "data.source": "/home/alice/Secret Study/train.csv",
        "data.unlabelled": "/home/alice/Secret Study/new",
        "data.group_pattern": r"/(\w+)/slide/",
        "model.from": "https://alice:secret@example.org/base?token=secret",
        "test": [{"source": "/mnt/secret/train.csv"}, {"source": "$SHARED/usps"}],
    }
    notes = (
        r"From /home/alice/Secret Study/train.csv, ~/secret/a.txt and C:\Users\alice\b.txt; see https://a.org/x/y/z."
    )
    record = kc.zoo.card(run)["run"] | {"started_from": "base?token=secret"}
    edit(run, locations, about={"notes": notes}, scores={"/home/alice/site": {}}, run=record)
    entry = kc.serving.publish(run, tmp_path / "entry")
    for file in ("README.md", "card.json", "recipe.toml"):
        assert not [word for word in ("alice", "secret", str(tmp_path)) if word in (entry / file).read_text().lower()]
    recipe = Recipe.read(entry / "recipe.toml")
    assert (recipe.data.source, recipe.data.unlabelled.source) == ("$DATA/train.csv", "$DATA/new")
    assert [test.source for test in recipe.test] == ["$DATA_2/train.csv", "$SHARED/usps"]
    assert (recipe.model.start, recipe.data.group_pattern) == ("https://example.org/base", r"/(\w+)/slide/")
    assert recipe.about["notes"] == "From $DATA/train.csv, a.txt and b.txt; see https://a.org/x/y/z."


@pytest.mark.parametrize(
    "arguments", [{"run": 42}, {"folder": None}, {"name": 3}, {"twin": 1}, {"terms": 4.0}, {"digests": "no"}]
)
def test_an_argument_of_the_wrong_type_is_named(run, tmp_path, arguments):
    with pytest.raises(kc.InputError, match=f"Expected `{next(iter(arguments))}` as"):
        kc.serving.publish(**{"run": run, "folder": tmp_path / "entry"} | arguments)
    assert not (tmp_path / "entry").exists()


@pytest.mark.parametrize("depth", [500, 100_000])
def test_a_deeply_nested_card_is_refused(run, tmp_path, depth):
    text = (run / "card.json").read_text(encoding="utf-8")
    nested = text.replace('"description": {', '"description": {"a": ' + "[" * depth + "]" * depth + ",")
    (run / "card.json").write_text(nested, encoding="utf-8")
    with pytest.raises(kc.InputError, match=r"card\.json is damaged"):
        kc.serving.publish(run, tmp_path / "entry")


def test_the_users_text_stays_text_on_the_page(run, tmp_path):
    edit(run, scores={"a|b <img src=x>": {"accuracy": 0.5}})
    entry = kc.serving.publish(run, tmp_path / "entry", summary="# *Big* [link](x)\n\n{{ 1 + 1 }} _a_ b_c")
    html = MarkdownIt().enable("table").render((entry / "README.md").read_text())
    assert "<td>a|b &lt;img src=x&gt;</td>" in html
    assert "<p># *Big* [link](x) {{ 1 + 1 }} _a_ b_c</p>" in html


def test_nothing_is_overwritten_unasked_and_other_files_stay(run, tmp_path):
    (entry := tmp_path / "clone").mkdir()
    (entry / "LICENSE").write_text("mine")
    with pytest.raises(kc.InputError, match="--overwrite"):
        kc.serving.publish(run, entry)
    with pytest.raises(kc.InputError, match="other than the run's own"):
        kc.serving.publish(run, run, overwrite=True)
    kc.serving.publish(run, entry, overwrite=True)
    assert sorted(path.name for path in entry.iterdir()) == ["LICENSE", *FILES]


def test_an_entry_with_rounded_kernels_is_half_the_size_and_opens_in_stock_keras(run, tmp_path):
    model = kc.models.resnet(2, stages=2)
    round_kernels(model)
    model.save(run / "model.keras")
    edit(run, sha256={"model.keras": sha256(run / "model.keras")})
    file = kc.serving.publish(run, tmp_path / "entry") / "model.keras"
    assert file.stat().st_size < 2 * model.count_params()
    np.testing.assert_equal(keras.saving.load_model(file).get_weights(), model.get_weights())
