import gzip
import json

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_condnets as kc
from keras_condnets.errors import InputError
from keras_condnets.evaluation.scoring import dataset_stats
from keras_condnets.layers.slicing import Slicing
from tests.inference.stand_ins import classifier, detector, segmenter, visible
from tests.scans import PATIENT, ball, ct_values, reoriented, save_nifti, save_series

TURNED = [[2, -1], [0, 1], [1, -1]]


def read(path):
    return np.asarray(nibabel.load(path).dataobj)


@pytest.mark.parametrize("plane", [None, "sagittal"])
def test_a_mask_lies_on_its_volume(tmp_path, plane):
    values, labels = ball((20, 24, 12))
    image = reoriented(save_nifti(tmp_path / "plain.nii", values, (1, 1, 3)), "a.b.nii.gz", TURNED)
    truth = read(reoriented(save_nifti(tmp_path / "m.nii", labels, (1, 1, 3)), "turned.nii", TURNED))
    model = segmenter(radius=0, slicing=Slicing(plane))
    result = kc.predict(model, image, tmp_path / "out", probabilities=True, overlay=True)
    assert visible(tmp_path / "out") == ["a.b.nii.gz", "a.b.overlay.jpg", "a.b.probabilities.nii.gz"]
    assert_array_equal(nibabel.load(result.files["mask"]).affine, nibabel.load(image).affine)
    assert (read(result.files["mask"]) != truth).sum() <= (0.05 * truth.sum() if plane else 0)
    assert_array_equal(result.probabilities.argmax(axis=-1), result.mask)
    assert_array_equal(kc.predict(model, image).mask, result.mask)
    assert PATIENT.encode() not in gzip.decompress(result.files["mask"].read_bytes())
    assert kc.predict(model, image, tmp_path / "out").kept


def test_a_series_gives_one_mask_in_the_place_of_its_nifti_file(tmp_path):
    image = save_nifti(tmp_path / "a.nii", ct_values((12, 16, 6)), (0.5, 0.5, 3))
    model = segmenter(radius=0, slicing=Slicing(window=(-30, 170)))
    (tmp_path / "scans").mkdir()
    save_series(tmp_path / "scans/liver", image)
    (result,) = kc.predict(model, tmp_path / "scans", tmp_path / "out")
    assert visible(tmp_path / "out") == ["liver.nii.gz"]
    upright = nibabel.as_closest_canonical(nibabel.load(result.files["mask"]))
    assert_allclose(upright.affine, nibabel.load(image).affine, atol=1e-4)
    assert_array_equal(upright.dataobj, read(image) >= 70)


def test_the_modality_is_the_models_unless_it_is_given(tmp_path):
    image = save_nifti(tmp_path / "a.nii", ct_values((12, 16, 6)))
    assert kc.predict(segmenter(), image).modality == "ct"
    model = segmenter(slicing=Slicing(modality="mri"))
    with pytest.warns(UserWarning, match="look like CT were read as MRI"):
        assert kc.predict(model, image).modality == "mri"
    assert kc.predict(model, image, modality="CT").modality == "ct"
    with pytest.raises(InputError, match="'ct' or 'mri'"):
        kc.predict(model, image, modality="pet")


def test_a_volume_has_one_label_and_no_points(tmp_path):
    values = np.broadcast_to(np.float32([0, 0, 0, 204]), (16, 16, 4))
    image = save_nifti(tmp_path / "a.nii", values)
    assert_allclose(kc.predict(classifier(), image, value_range=(0, 255)).probabilities, [0.8, 0.2], atol=1e-6)
    with pytest.raises(InputError, match="segmented or classified"):
        kc.predict(detector(), image)


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def write_dataset(folder, shapes):
    for i, shape in enumerate(shapes):
        for kind, values in zip("am", ball(shape, seed=i), strict=True):
            save_nifti(folder / f"{kind}{i}.nii.gz", values, (1, 1, 2))
    (folder / "m.csv").write_text("image,mask\n" + "".join(f"a{i}.nii.gz,m{i}.nii.gz\n" for i in range(len(shapes))))
    return folder / "m.csv"


def test_the_score_is_the_mean_over_the_volumes_that_predict_writes(tmp_path):
    dataset = kc.data.load(write_dataset(tmp_path, [(8, 8, 6), (32, 32, 12)]))
    predictor = kc.inference.Predictor(model := segmenter(radius=2, slicing=Slicing("coronal")))
    each = [dice(kc.predict(model, tmp_path / f"a{i}.nii.gz").mask, read(tmp_path / f"m{i}.nii.gz")) for i in range(2)]
    assert abs(each[0] - each[1]) > 0.1
    assert predictor.task.scores(dataset_stats(predictor, dataset))["dice"] == pytest.approx(np.mean(each))


def test_the_default_learns_from_volumes_and_carries_how_it_cut_them(tmp_path):
    manifest = write_dataset(tmp_path, [(16, 16, 8)] * 6)
    changes = {"training.epochs": 1, "training.steps_per_epoch": 150, "model.options.widths": [8, 8]}
    run = kc.train(manifest, tmp_path / "run", changes=changes, verbose=False)
    assert kc.models.describe(run.model).slicing == Slicing("axial", "mri", context=2, step=0.002)
    assert run.card["data"]["examples"] == {"train": 5, "validation": 1, "test": 0}
    report = kc.evaluate(run, manifest, tmp_path / "report", resamples=0)
    assert report["pooled"]["scores"]["dice"] == pytest.approx(run.card["validation"]["dice"])
    values, labels = ball((32, 32, 16), seed=9)
    finer = reoriented(save_nifti(tmp_path / "new.nii", 50 * values, (0.5, 0.5, 1)), "finer.nii", TURNED)
    mask = nibabel.load(kc.predict(run, finer, tmp_path / "out").files["mask"])
    assert dice(np.asarray(nibabel.as_closest_canonical(mask).dataobj), labels) > 0.8
    assert "MRI" in json.dumps(report)
