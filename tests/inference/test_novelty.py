import csv
import zipfile

import keras
import numpy as np
import pytest
from keras import layers
from rasterio.warp import transform
from skimage import data
from skimage.measure import block_reduce
from typer.testing import CliRunner

import keras_condnets as kc
from keras_condnets.data.images.regions import at_size
from keras_condnets.inference import fit_novelty
from keras_condnets.inference.novelty import CELL, WINDOW
from keras_condnets.inference.summarizing import fit_novelty_to_tiles
from keras_condnets.inference.tracing import FLOOR, KNEE, Tracer
from keras_condnets.models.features import current_summary, feature_layers
from keras_condnets.models.graph import tap
from keras_condnets_cli.main import app
from tests.inference.stand_ins import UTM, save, save_raster, visible

TISSUE, PHOTO = data.immunohistochemistry()[:256], data.astronaut()


def crops(image, count, side, seed=0):
    corners = np.random.default_rng(seed).integers(0, np.subtract(image.shape[:2], side), (count, 2))
    return np.stack([image[top : top + side, left : left + side] for top, left in corners])


def foreign(side, count=1):
    """Saturated green and blue stripes, which no camera makes of brown tissue."""
    stripes = np.where(np.indices((side, side))[1, ..., None] // 3 % 2, [0, 255, 0], [0, 0, 255])
    return np.stack([stripes.astype("uint8")] * count)


TRAINING = crops(TISSUE, 60, 24)


def small_classifier():
    return fit_novelty(kc.models.cifar_net(widths=(8, 8), input_size=24, kernel_size=3), TRAINING)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    keras.utils.set_random_seed(0)
    small_classifier().save(path := tmp_path_factory.mktemp("novelty") / "model.keras")
    return path


@pytest.fixture(scope="module")
def segmenter():
    keras.utils.set_random_seed(0)
    return fit_novelty(kc.models.unet(widths=(4, 8)), crops(TISSUE, 24, 96))


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_one_is_the_edge_of_the_training_data_and_another_kind_is_flagged(classifier):
    fresh = np.array([result.novelty for result in kc.predict(classifier, crops(TISSUE, 200, 24, seed=1))])
    assert 0.85 < np.mean(fresh < 1) <= 1
    assert fresh.max() > 0.8
    dimmer = kc.predict(classifier, (crops(TISSUE, 50, 24, seed=2) * [0.9, 0.85, 0.8]).astype("uint8"))
    assert np.mean([result.unfamiliar for result in dimmer]) <= 0.1
    result = kc.predict(classifier, foreign(24)[0])
    assert (result.unfamiliar, type(result.novelty), result.novelty_tiles) == (True, float, None)


def test_the_summary_changes_no_prediction_and_holds_no_image(classifier):
    model, images = kc.zoo.load(classifier), TRAINING[:3]
    assert len(model.outputs) == 1
    found = [result.probabilities for result in kc.predict(model, images)]
    np.testing.assert_allclose(found, model(images.astype("float32")), atol=1e-6)
    with zipfile.ZipFile(classifier) as archive, np.load(archive.open("assets/layers/described/novelty.npz")) as stored:
        assert sum(array.size for array in stored.values()) < TRAINING[0].size


def test_the_score_of_an_image_does_not_depend_on_its_batch_or_on_flips(classifier):
    model = kc.zoo.load(classifier)
    together = kc.predict(model, [TRAINING[0], *foreign(24, 3)])[0].novelty
    assert kc.predict(model, TRAINING[0], flips=True).novelty == pytest.approx(together, rel=1e-4)


def fitted(model):
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    model.train_on_batch(TRAINING[:4], np.array([0, 1, 2, 3]))
    return model


def fitted_head(model):
    kc.models.freeze(model)
    return fitted(model)


def rewired(model):
    model.get_layer("dense").activation = keras.activations.tanh
    return model


CHANGES = {
    "fit": fitted,
    "fit of the head": fitted_head,
    "new head": lambda model: kc.models.adapt(model, num_classes=3),
    "channels": lambda model: kc.models.adapt(model, channels=1),
    "similarity": lambda model: kc.models.insert_similarity(model, "block1_relu", 3),
    "same weights, another graph": rewired,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_reports_no_stale_novelty(classifier, change, tmp_path, capsys):
    model, image = kc.zoo.load(classifier), TRAINING[0, ..., 0]
    assert kc.predict(model, image).novelty
    (model := CHANGES[change](model)).save(tmp_path / "changed.keras")
    for changed in (model, tmp_path / "changed.keras"):
        result = kc.predict(changed, image, tmp_path / "out", verbose=True)
        assert (result.novelty, result.unfamiliar) == (None, None)
        assert "kc.fit_novelty" in capsys.readouterr().err
    assert visible(tmp_path / "out") == ["predictions.csv"]


def test_a_predictor_that_follows_training_stops_giving_a_novelty(classifier):
    predictor = kc.inference.Predictor(model := kc.zoo.load(classifier))
    assert predictor.novelties([(TRAINING[0], None)])[0].novelty < 2
    weights = model.get_weights()
    fitted(model)
    assert predictor.novelties([(TRAINING[0], None)]) == [None]
    assert kc.predict(model, TRAINING[0]).novelty is None
    model.set_weights(weights)
    assert kc.predict(model, TRAINING[0]).novelty < 2


def test_renaming_and_freezing_keep_the_summary(classifier):
    model = kc.zoo.load(classifier, class_names=list("abcdefghij"), freeze=True)
    assert kc.predict(model, PHOTO).novelty == pytest.approx(kc.predict(classifier, PHOTO).novelty)


def test_a_nested_stock_model_gets_it_by_one_call(tmp_path):
    body = keras.Sequential([layers.Conv2D(6, 3, activation="relu", name="inner"), layers.GlobalMaxPooling2D()])
    model = keras.Sequential([keras.Input((24, 24, 3)), layers.Rescaling(1 / 255), body, layers.Dense(1, "sigmoid")])
    fit_novelty(model, TRAINING).save(tmp_path / "stock.keras")
    assert current_summary(loaded := kc.zoo.load(tmp_path / "stock.keras")).layers == ("inner",)
    assert [result.unfamiliar for result in kc.predict(loaded, [TRAINING[0], *foreign(24)])] == [False, True]


@pytest.mark.parametrize("images", [TRAINING[:1], np.zeros((3, 9, 9, 3), "uint8")], ids=["one", "blank"])
def test_next_to_no_data_gives_a_finite_novelty(images):
    model = kc.models.cifar_net(widths=(4,), input_size=12)
    fit_novelty_to_tiles(model, [at_size(image, (12, 12)) for image in images])
    assert 0 < kc.predict(model, images[0]).novelty < 2


@pytest.mark.parametrize("classes", [1, 2], ids=["framed", "unframed"])
def test_a_dense_models_features_are_the_mean_and_spread_around_each_cell(classes):
    model, image = kc.models.unet(classes, widths=(4, 4, 4)), PHOTO[None, :112, :150].astype("float32")
    first, *_, last = names = feature_layers(model)
    assert (first, last) == ("encoder0_1_relu", "encoder2_2_relu")
    found = Tracer(model).trace(lambda _, features: features, names)(image)[0].numpy()
    assert found.shape == (7, 10, 2 * 6 * 4)
    for name, stride, layer in ((first, 1, 0), (last, 4, 5)):
        maps, frame = np.asarray(tap(model, model.get_layer(name))(image)[1][0]), 16 * (classes == 1)
        top, left, side = (CELL + frame) // stride, (4 * CELL + frame) // stride, WINDOW * CELL // stride
        cells = block_reduce(maps[top : top + side, left : left + side], (CELL // stride, CELL // stride, 1), np.mean)
        mean = cells.mean((0, 1))
        expected = np.stack([mean, np.sqrt(cells.var((0, 1)) + FLOOR * mean**2)])
        np.testing.assert_allclose(found[3, 6].reshape(2, 6, 4)[:, layer], expected / np.sqrt(expected + KNEE), 1e-4)


def test_a_large_raster_gets_a_novelty_by_tile_however_it_is_cut(segmenter, tmp_path):
    scene = np.concatenate([TISSUE, foreign(256)[0], np.zeros((256, 256, 3), "uint8"), TISSUE[:, :100]], axis=1)
    scene[:, :768] |= 1
    path = save_raster(tmp_path / "scene.tif", scene, nodata=0)
    result = kc.predict(segmenter, path, tmp_path / "out", tile=208)
    tiles = rows(tmp_path / "out/scene.novelty.csv")
    expected = [("0", "256", "False"), ("256", "256", "False"), ("512", "256", "True"), ("1024", "100", "False")]
    assert [(tile["x"], tile["width"], tile["unfamiliar"]) for tile in tiles] == expected
    centre = transform(UTM["crs"], "EPSG:4326", [500_000 + 640 * 0.5], [5_000_000 - 128 * 0.5])
    assert [float(tiles[2][key]) for key in ("longitude", "latitude")] == pytest.approx(np.ravel(centre), abs=1e-7)
    whole = kc.predict(segmenter, path, tile=2048)
    np.testing.assert_allclose(result.novelty_tiles, whole.novelty_tiles, rtol=0.02)
    mean = np.average(np.log(whole.novelty_tiles[:, 4]), weights=[256, 256, 256, 100])
    assert result.novelty == pytest.approx(np.exp(mean), rel=0.02)


def test_each_patch_of_a_map_has_the_novelty_that_it_has_alone(classifier):
    model, patches = kc.zoo.load(classifier), [*TRAINING[:2], *foreign(24), TRAINING[2]]
    scene = np.concatenate([np.concatenate(patches[:2], axis=1), np.concatenate(patches[2:], axis=1)])
    tiles = kc.predict(model, scene, patches=True).novelty_tiles
    alone = [result.novelty for result in kc.predict(model, patches)]
    np.testing.assert_array_equal(tiles[:, :4], [[x, y, 24, 24] for y in (0, 24) for x in (0, 24)])
    np.testing.assert_allclose(tiles[:, 4], alone, rtol=1e-4)


def test_the_table_covers_every_result_in_the_folder(segmenter, tmp_path):
    out, a, b = tmp_path / "out", save(tmp_path / "a.png", TISSUE[:96]), save(tmp_path / "novelty.png", foreign(96)[0])
    first, _ = kc.predict(segmenter, a, out), kc.predict(segmenter, b, out)
    again = kc.predict(segmenter, a, out)
    assert (again.kept, again.novelty, again.unfamiliar) == (True, first.novelty, False)
    assert {row["path"]: row["unfamiliar"] for row in rows(out / "novelty.csv")} == {str(a): "False", str(b): "True"}

    kc.predict(kc.models.unet(widths=(4, 4)), [a, b], out, overwrite=True)
    assert "novelty.csv" not in visible(out)
    (out / "novelty.csv").write_text("mine")
    with pytest.raises(kc.InputError, match="--overwrite"):
        kc.predict(segmenter, save(tmp_path / "c.png", TISSUE[:32]), out)
    assert (out / "novelty.csv").read_text() == "mine"


def test_results_from_before_the_summary_are_made_again(tmp_path):
    model, path = kc.models.cifar_net(widths=(4,), input_size=12), save(tmp_path / "a.png", TRAINING[0])
    assert kc.predict(model, path, tmp_path / "out").novelty is None
    assert kc.predict(fit_novelty(model, TRAINING[:8]), path, tmp_path / "out").novelty


def test_the_commands_say_how_many_images_are_unfamiliar(classifier, tmp_path):
    lines = ["image,label,domain"]
    for i, image in enumerate([*TRAINING[:3], *foreign(24), *foreign(30)]):
        lines.append(f"{save(tmp_path / f'in/{i}.png', image)},{i % 2},{'tissue' if i < 3 else 'stripes'}")
    said = CliRunner().invoke(app, ["predict", str(classifier), str(tmp_path / "in"), "--out", str(tmp_path / "out")])
    assert "Unfamiliar: 2 of 5 images" in (text := " ".join(said.output.split()))
    assert "keras-condnets adapt" in text
    table = rows(tmp_path / "out/novelty.csv")
    assert list(table[0]) == ["path", "novelty", "unfamiliar"]

    (tmp_path / "test.csv").write_text("\n".join(lines))
    report = kc.evaluate(classifier, tmp_path / "test.csv", tmp_path / "report", resamples=0)
    median = np.median([float(row["novelty"]) for row in table[:3]])
    assert report["domains"]["tissue"]["novelty"] == {"median": pytest.approx(median, rel=1e-4), "unfamiliar": 0}
    assert [part["novelty"]["unfamiliar"] for part in (report["domains"]["stripes"], report["pooled"])] == [1, 0.4]
    assert "100.0% unfamiliar" in (tmp_path / "report/report.html").read_text("utf-8")
