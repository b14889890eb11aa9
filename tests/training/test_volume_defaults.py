import numpy as np

import keras_condnets as kc
from keras_condnets.layers import Description
from keras_condnets.layers.slicing import Slicing
from keras_condnets.tasks import Segmentation
from keras_condnets.training.batches import Sampler
from keras_condnets.training.plan import make_plan
from keras_condnets.training.recipe import Recipe
from tests.scans import ct_values, save_nifti


def scans(folder, count, mask, spacing=(1, 1, 3)):
    """CT volumes with 300 HU wherever `mask` marks them."""
    for i in range(count):
        save_nifti(folder / f"{i}.nii", np.where(mask, np.int16(300), ct_values(mask.shape, seed=i)), spacing)
    save_nifti(folder / "mask.nii", mask, spacing)
    (folder / "m.csv").write_text("image,mask\n" + "".join(f"{i}.nii,mask.nii\n" for i in range(count)))
    return folder / "m.csv"


def test_the_plane_and_the_ct_window_follow_from_the_volumes(tmp_path):
    mask = np.zeros((12, 6, 12), np.uint8)
    mask[4:8, 2:4, 4:8] = 1
    plan = make_plan(Recipe.of(scans(tmp_path, 4, mask, (1, 4, 1))))
    assert plan.description.slicing == Slicing("coronal", "ct", (100, 500), 2, 0.004)
    assert (plan.recipe.model.channels, plan.description.pixel_size) == (5, 0.001)
    assert make_plan(plan.recipe).description == plan.description


def test_cubic_voxels_are_sliced_where_the_labels_are_thinnest(tmp_path):
    mask = np.zeros((12, 12, 12), np.uint8)
    mask[4:6, 2:9, 3:8] = 1
    recipe = Recipe.of(scans(tmp_path, 4, mask, (1, 1, 1)))
    assert make_plan(recipe).description.slicing.plane == "sagittal"
    assert make_plan(recipe.updated({"data.plane": "axial"})).description.slicing.plane == "axial"


def test_a_class_that_keeps_to_one_side_in_any_slice_rules_out_mirroring(tmp_path):
    mask = np.zeros((12, 12, 4), np.uint8)
    mask[3:9, 3:9, 0] = 1
    assert make_plan(Recipe.of(scans(tmp_path, 16, mask))).augment.flip == "horizontal"
    mask[2:4, 5:7, 3] = 2
    assert make_plan(Recipe.of(scans(tmp_path, 16, mask))).augment.flip == "none"


def test_a_small_organ_is_in_a_third_of_the_crops_and_under_its_label(tmp_path):
    mask = np.zeros((64, 64, 30), np.uint8)
    mask[50:53, 9:12, 7] = 1
    task = Segmentation(Description("segmentation", ("a", "b"), input_size=16, slicing=Slicing(window=(0, 300))))
    dataset = kc.data.load(scans(tmp_path, 1, mask))
    images, targets, _, _ = Sampler(dataset, task, side=16, batch_size=300, steps_per_epoch=1, seed=0).batch(0)
    assert 0.25 < (targets == 1).any(axis=(1, 2, 3)).mean() < 0.42
    np.testing.assert_array_equal(images > 254, targets == 1)
