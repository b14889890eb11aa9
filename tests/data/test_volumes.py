import gzip
from itertools import permutations, product

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import keras_condnets as kc
from keras_condnets.errors import InputError
from tests.scans import ball, ct_values, reoriented, save_nifti, save_series

ORIENTATIONS = [np.column_stack(pair) for pair in product(permutations(range(3)), product((1, -1), repeat=3))][::5]


def all_slices(dataset, i=0):
    return np.stack([source.read() for source in dataset.slices(i)])


def one_pair(folder, image, mask, **options):
    (folder / "m.csv").write_text(f"image,mask\n{image.name},{mask.name}\n")
    return kc.data.load(folder / "m.csv", kc.data.DataOptions(**options))


def test_every_order_of_the_axes_gives_the_same_slices_and_masks(tmp_path):
    values, labels = ball((10, 12, 6))
    image, mask = (save_nifti(tmp_path / name, x, (1, 1, 3)) for name, x in (("a.nii", values), ("m.nii", labels)))
    plain = one_pair(tmp_path, image, mask)
    # As radiologists view it: the patient's right is on the left, the front is up, and the top slice comes first.
    assert_array_equal(plain.masks(0), labels[::-1, ::-1, ::-1].T)
    slices, masks = all_slices(plain), plain.masks(0)
    for i, (first, second) in enumerate(zip(ORIENTATIONS, ORIENTATIONS[::-1], strict=True)):
        turned = one_pair(tmp_path, reoriented(image, f"a{i}.nii", first), reoriented(mask, f"m{i}.nii", second))
        assert_array_equal(all_slices(turned), slices)
        assert_array_equal(turned.masks(0), masks)
        assert turned.fingerprint() == plain.fingerprint()


@pytest.mark.parametrize(
    ("spacing", "plane", "size", "pixel_size"),
    [
        ((1, 1, 1), None, (12, 10), 1e-3),
        ((4, 0.5, 0.5), None, (6, 12), 5e-4),
        ((1, 1, 3), "coronal", (18, 10), 1e-3),
    ],
)
def test_slices_are_cut_as_they_were_acquired_and_have_square_pixels(tmp_path, spacing, plane, size, pixel_size):
    image, mask = (save_nifti(tmp_path / f"{i}.nii.gz", x, spacing) for i, x in enumerate(ball((10, 12, 6))))
    dataset = one_pair(tmp_path, image, mask, plane=plane)
    assert dataset.image(0).shape[:2] == dataset.target(0).shape == size
    assert dataset.table[["height", "width", "pixel_size"]].iloc[0].tolist() == [*size, pixel_size]


def test_context_lies_at_the_models_distance_whatever_the_spacing(tmp_path):
    ramp = np.broadcast_to(np.arange(9, dtype="f4") * 10, (4, 4, 9))
    slicing = kc.layers.slicing.Slicing(context=1, step=0.001)
    options = kc.data.ReadOptions(value_range=(0, 255), slicing=slicing)
    for thickness, expected in ((1, [50, 40, 30]), (4, [42.5, 40, 37.5]), (0.5, [60, 40, 20])):
        with kc.data.open_image(save_nifti(tmp_path / "a.nii", ramp, (1, 1, thickness)), options, page=4) as image:
            assert_allclose(image.read()[0, 0], expected)


def test_mri_is_scaled_by_volume_and_ct_is_not(tmp_path):
    values = ball((16, 16, 8))[0]
    values[..., 0] /= 10
    first, second = (
        np.stack([kc.data.read_image(path, page=k) for k in range(8)])
        for path in (save_nifti(tmp_path / "a.nii", values), save_nifti(tmp_path / "b.nii", values * 37 + 5))
    )
    assert_allclose(first, second, atol=1e-2)
    assert first[-1].max() < first[3].max() / 5
    hounsfield = ct_values((16, 16, 8))
    pixels = kc.data.read_image(save_nifti(tmp_path / "ct.nii", hounsfield), page=0)
    assert_allclose(pixels[..., 0], (hounsfield[::-1, ::-1, -1].T + 1024) / 4095 * 255, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "modality"),
    [
        (lambda ct, mri: ct, "ct"),
        (lambda ct, mri: np.where(ct < -900, -3024, ct), "ct"),
        (lambda ct, mri: ct.clip(-175, 250), "ct"),
        (lambda ct, mri: np.pad(ct, [(0, 200), (0, 0), (0, 0)], "edge"), "ct"),
        (lambda ct, mri: mri, "mri"),
        (lambda ct, mri: (mri - mri.mean()) / mri.std(), "mri"),
        (lambda ct, mri: mri * 100 - 9000, "mri"),
    ],
)
def test_the_values_tell_ct_from_mri(tmp_path, change, modality):
    path = save_nifti(tmp_path / "a.nii", change(ct_values((16, 16, 8)), ball((16, 16, 8))[0]))
    assert kc.data.read_volume(path).modality == modality


def test_the_modality_is_said_and_can_be_overridden(tmp_path):
    image, mask = (save_nifti(tmp_path / f"{i}.nii", x) for i, x in enumerate(ball((10, 12, 6))))
    told, stated = one_pair(tmp_path, image, mask), one_pair(tmp_path, image, mask, modality="CT")
    assert "as MRI" in told.notes()[0]
    assert "as CT" in stated.notes()[0]
    assert np.ptp(stated.image(0)) < 20 < np.ptp(told.image(0))


def test_a_mask_on_another_grid_is_placed_by_its_affine(tmp_path):
    values, labels = ball((16, 16, 12))
    image = save_nifti(tmp_path / "a.nii", values, (1, 1, 2))
    nibabel.save(nibabel.load(save_nifti(tmp_path / "m.nii", labels, (1, 1, 2))).slicer[2:, 1:, 1:], tmp_path / "c.nii")
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), tmp_path / "bare.nii")
    expected = one_pair(tmp_path, image, tmp_path / "m.nii").masks(0)
    for name in ("c.nii", "bare.nii"):
        assert_array_equal(one_pair(tmp_path, image, tmp_path / name).masks(0), expected)
    with pytest.raises(InputError, match="affine differs"):
        one_pair(tmp_path, image, save_nifti(tmp_path / "other.nii", labels, (2, 2, 2)))


def test_mask_values_mean_what_they_mean_in_an_image(tmp_path):
    values, labels = ball((10, 12, 6))
    image, mask = save_nifti(tmp_path / "a.nii", values), save_nifti(tmp_path / "m.nii", labels * np.float32(255))
    assert_array_equal(one_pair(tmp_path, image, mask).masks(0), labels[::-1, ::-1, ::-1].T)
    with pytest.raises(InputError, match="whole numbers"):
        one_pair(tmp_path, image, save_nifti(tmp_path / "soft.nii", labels / 2))


def test_a_copy_in_another_order_and_scale_is_recognised(tmp_path):
    values = ball((10, 12, 6))[0]
    save_nifti(tmp_path / "a.nii", values)
    copy = reoriented(save_nifti(tmp_path / "b.nii", values * 4), "c.nii", ORIENTATIONS[3])
    other = save_nifti(tmp_path / "d.nii", ball((10, 12, 6), seed=1)[0])
    seen = kc.data.load_unlabelled(tmp_path / "a.nii").digests()
    assert [kc.data.load_unlabelled(path).is_among(seen)[0] for path in (copy, other)] == [True, False]


def test_a_volume_is_decompressed_once_for_all_its_slices(tmp_path, monkeypatch):
    path, opened, open_gzip = save_nifti(tmp_path / "a.nii.gz", ball((8, 8, 8))[0]), [], gzip.GzipFile
    monkeypatch.setattr(gzip, "GzipFile", lambda **given: opened.append(given) or open_gzip(**given))
    assert len({kc.data.read_image(path, page=page).tobytes() for page in range(8)}) == 8
    assert len(opened) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:40] + np.int16([3, 30000, 30000, 30000]).tobytes() + x[48:], "declares 30,000 x"),
        (lambda x: x[:40] + np.int16([3, 1000, 1000, 1000]).tobytes() + x[48:], "too small for the shape"),
        (lambda x: x[:40] + np.int16([3, -5, 8, 8]).tobytes() + x[48:], "declares -5 x"),
        (lambda x: x[:280] + bytes(48) + x[328:], "affine"),
        (lambda x: x[:600], "cut short"),
        (lambda x: b"<html>", "Not a NIfTI"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    content = save_nifti(tmp_path / "a.nii", ball((8, 8, 8))[0]).read_bytes()
    (path := tmp_path / "a.nii.gz").write_bytes(gzip.compress(damage(content)))
    with pytest.raises(InputError, match=message):
        kc.data.read_volume(path)


def test_a_file_that_was_compressed_in_parts_is_read_and_one_with_a_wrong_checksum_is_not(tmp_path):
    content = save_nifti(tmp_path / "a.nii", values := ball((8, 8, 8))[0]).read_bytes()
    (tmp_path / "parts.nii.gz").write_bytes(packed := gzip.compress(content[:900]) + gzip.compress(content[900:]))
    assert_array_equal(kc.data.read_volume(tmp_path / "parts.nii.gz").stored[..., 0], values)
    (tmp_path / "damaged.nii.gz").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    with pytest.raises(InputError, match="CRC"):
        kc.data.read_volume(tmp_path / "damaged.nii.gz")


def test_a_series_is_ordered_by_position_and_matches_its_nifti_file(tmp_path):
    values, labels = ct_values((10, 12, 6)), ball((10, 12, 6))[1]
    image, mask = (save_nifti(tmp_path / f"{i}.nii", x, (0.5, 0.7, 3)) for i, x in enumerate((values, labels)))
    series = one_pair(tmp_path, save_series(tmp_path / "series", image), mask)
    plain = one_pair(tmp_path, image, mask)
    assert_array_equal(all_slices(series), all_slices(plain))
    assert_array_equal(series.masks(0), plain.masks(0))


def test_a_series_with_a_gap_or_a_second_series_is_refused(tmp_path):
    image = save_nifti(tmp_path / "a.nii", ct_values((10, 12, 6)))
    with pytest.raises(InputError, match="from 1 to 2 mm apart"):
        kc.data.read_volume(save_series(tmp_path / "gap", image, slices=[0, 1, 3, 4, 5]))
    with pytest.raises(InputError, match="one DICOM series"):
        kc.data.read_volume(save_series(save_series(tmp_path / "two", image), image, uid="1.2.4"))
