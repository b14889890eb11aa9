import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import Dataset, uid

import keras_condnets as kc
from tests.inference.stand_ins import classifier


@pytest.fixture
def save_dicom(tmp_path):
    def write(name, values, photometric="MONOCHROME2", bits=None, compression=None, **tags):
        file = Dataset()
        file.SOPClassUID = uid.SecondaryCaptureImageStorage
        file.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
        file.update(tags)
        if compression:
            file.compress(compression)
        file.save_as(tmp_path / name, enforce_file_format=True)
        return tmp_path / name

    return write


@pytest.mark.parametrize("compression", [None, uid.RLELossless])
def test_ct_is_in_hounsfield_units_however_little_a_slice_holds(save_dicom, noise, compression):
    stored = noise((12, 16)).astype("u2")
    tags = {"Modality": "CT", "RescaleSlope": 2, "RescaleIntercept": -1000, "PixelSpacing": [0.5, 0.5]}
    with kc.data.open_image(save_dicom("a.dcm", stored, compression=compression, **tags)) as image:
        assert_allclose(image.read()[..., 0], (2.0 * stored - 1000 + 1024) / 4095 * 255, rtol=1e-5)
        assert image.pixel_size == 5e-4


def test_a_radiograph_has_its_declared_depth_and_bone_is_white_either_way(save_dicom, noise):
    stored = noise((12, 16)).astype("u2") * 3
    plain = kc.data.read_image(save_dicom("IM0001", stored, bits=12, Modality="DX"))
    assert_allclose(plain[..., 0], stored / 4095 * 255, rtol=1e-5)
    inverted = save_dicom("b.dcm", 4095 - stored, "MONOCHROME1", 12, Modality="DX")
    assert_allclose(kc.data.read_image(inverted), plain, atol=1e-3)


def test_colour_frames_are_pages(save_dicom, noise):
    path = save_dicom("a.dcm", frames := noise((3, 12, 16, 3)), "RGB")
    assert_array_equal(kc.data.read_image(path, page=2), frames[2])
    assert [result.page for result in kc.predict(classifier(), path)] == [0, 1, 2]


def test_frames_that_the_file_cannot_hold_fail_once(save_dicom, noise):
    with pytest.raises(kc.inference.FailedImagesError, match="too small for its 900,000 frame") as error:
        kc.predict(classifier(), save_dicom("a.dcm", noise((12, 16)), NumberOfFrames=900_000))
    assert len(error.value.failures) == 1


@pytest.mark.parametrize("tag", ["PatientID", "StudyInstanceUID"])
def test_the_images_of_a_patient_stay_together(save, save_dicom, noise, tag):
    files = [save_dicom(f"{i}.dcm", noise((8, 8)), **{"PatientID": "anonymous", tag: f"1.{i // 4}"}) for i in range(40)]
    manifest = save("m.csv", "image,label\n" + "".join(f"{file},{i % 2}\n" for i, file in enumerate(files)))
    train, validation, _, _ = kc.data.split(kc.data.load(manifest))
    assert (train.table["group"].value_counts() == 4).all()
    assert not set(train.table["group"]) & set(validation.table["group"])
    assert not train.table["group"].str.contains(r"1\.\d").any(), "an id could reach a model's metadata"
    assert not kc.data.load(manifest, kc.data.DataOptions(columns={"group": ""})).table["group"].any()
