import numpy as np
import pytest

from keras_condnets import data
from keras_condnets.errors import InputError


def test_the_two_til_patients_in_two_splits_are_found(data_root):
    with pytest.raises(InputError, match=r"(?s)2 problems.*TCGA-A7-A0DB.*TCGA-A7-A13G"):
        data.load(data_root / "til_brca_m2c/metadata.csv")


def test_neighbouring_aerial_tiles_stay_on_one_side(data_root):
    """The tiles' names hold their place on the web map's grid, which the split never sees."""
    parts = data.split(data.load(data_root / "aerial/index.csv"))[:2]
    one, other = (p.table.source_tile.str.extract(r"OAM-(\d+)-(\d+)").dropna().to_numpy(int) for p in parts)
    assert np.abs(one[:, None] - other).max(axis=-1).min() > 1


def test_a_geotiff_and_its_png_have_the_same_pixels(data_root):
    np.testing.assert_array_equal(
        data.read_image(data_root / "geotiff/austin_rgb8_utm.tif"),
        data.read_image(data_root / "aerial/images/austin__austin1_r2000_c2000.png"),
    )


def test_the_derived_field_of_view_of_chase_is_a_disc_that_holds_the_vessels(data_root):
    """08R is among the darkest of the photographs."""
    dataset = data.load(data_root / "CHASE_DB1", data.DataOptions(where={"child": ["01", "08"]}))
    for i, row in enumerate(dataset.table.itertuples()):
        inside = dataset.target(i) != data.IGNORE
        assert inside.sum() == pytest.approx(np.pi / 4 * inside.any(0).sum() * inside.any(1).sum(), rel=0.02)
        assert inside[data.read_image(data_root / "CHASE_DB1" / row.mask)[..., 0] > 0].mean() > 0.995
