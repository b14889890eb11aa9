"""Workbooks, templates, and whatever else lies in a data folder."""

import openpyxl
import pytest

from keras_condnets import data
from keras_condnets.data import DataOptions
from keras_condnets.errors import InputError
from tests.scans import ball, ct_values, save_nifti, save_series

pytestmark = pytest.mark.filterwarnings("ignore::keras_condnets.data.DataWarning")
NAMES = ["cat/x_007", "cat/x_008", "dog/y_009", "dog/y_010"]


@pytest.fixture(autouse=True)
def _class_folders(save, noise):
    for name in NAMES:
        save(f"{name}.png", noise())


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the images"])
    sheet = book.create_sheet("Data")
    rows = [["cat", "x", 7, "p1", 0.5], ["cat", "x", 8, None, 1.0], [], ["dog", "y", 9, 17.0, 2.25]]
    for row in [["A title"], ["Label", "Site", "uid", "Patient", "dose"], *rows]:
        sheet.append(row)
    for cell in sheet["C"]:
        cell.number_format = "000"
    sheet.merge_cells("D3:D4")
    book.save(tmp_path / "m.xlsx")
    options = DataOptions(columns={"image": "{label}/{site}_{uid}.png"})
    for source in (tmp_path / "m.xlsx", tmp_path):
        table = (dataset := data.load(source, options)).table
        assert table.name.tolist() == [f"{name}.png" for name in NAMES[:3]]
        assert (table.group.tolist(), table.domain.tolist()) == (["p1", "p1", "17"], ["x", "x", "y"])
        assert dataset.metadata(["dose"])["dose"].tolist() == [0.5, 1, 2.25]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "m.xlsx")
    with pytest.raises(InputError, match="Data Copy"):
        data.load(tmp_path / "m.xlsx", options)


def test_what_is_no_workbook_is_called_that(save):
    with pytest.raises(InputError, match="Not an Excel workbook"):
        data.load(save("m.xlsx", "image,label\n"))


def test_templates_build_any_role(save):
    path = save("m.csv", "class,set,UID\ncat,x,7.0\ndog,y,10.0\n")
    table = data.load(path, DataOptions(columns={"image": "{class}/{set}_{uid:03d}.png", "group": "{set}-{uid}"})).table
    assert (table.name.tolist(), table.group.tolist()) == (["cat/x_007.png", "dog/y_010.png"], ["x-7", "y-10"])
    for template in ("{class}/{uuid}.png", "{uid.__class__}.png"):
        with pytest.raises(InputError, match="Unknown column"):
            data.load(path, DataOptions(columns={"image": template}))


@pytest.mark.parametrize("spell", ["{}.png".format, lambda name: name[4:], lambda name: f"D:\\data\\{name}.PNG"])
def test_a_table_beside_class_folders_gives_the_patients(tmp_path, save, spell):
    rows = [f"{i // 2};{spell(name)};s{i}" for i, name in enumerate(NAMES)][::-1]
    save("about.csv", "\n".join(["Patient ID;scan;ward", *rows]))
    table = data.load(tmp_path, DataOptions(columns={"domain": "ward"})).table
    assert (table.group.tolist(), table.domain.tolist()) == (list("0011"), ["s0", "s1", "s2", "s3"])
    save("about.csv", "\n".join(["Patient ID;scan;ward", *rows[1:]]))
    with pytest.raises(InputError, match=r"(?s)without a row.*y_010"):
        data.load(tmp_path)


def test_row_numbers_are_not_taken_for_the_names_of_images(tmp_path, save, noise):
    save("d/a/1.png", noise())
    save("d/b/2.png", noise())
    save("d/about.csv", "row,scan,patient\n1,2.png,p\n2,1.png,q\n")
    assert data.load(tmp_path / "d").table.group.tolist() == ["q", "p"]


def test_a_manifest_in_its_folder_may_give_bare_names(tmp_path, save, noise):
    save("about.csv", "file,label,patient\nx_007,b,1\ny_010.png,a,2\n")
    dataset = data.load(tmp_path)
    assert (dataset.table.name.tolist(), dataset.labels.tolist()) == (["cat/x_007.png", "dog/y_010.png"], [1, 0])
    save("dog/x_007.png", noise())
    with pytest.raises(InputError, match="row 2: x_007"):
        data.load(tmp_path)


def test_a_table_of_patients_that_cannot_be_joined_stops_the_reading(tmp_path, save):
    save("patients.csv", "patient,age\nx,50\ny,60\n")
    with pytest.raises(InputError, match=r"(?s)group_pattern.*patients\.csv"):
        data.load(tmp_path)
    assert data.load(tmp_path, DataOptions(group_pattern=r"/(\w)_")).table.group.tolist() == list("xxyy")


def test_no_file_is_passed_over_in_silence(tmp_path, save):
    save("README.md", "About")
    save("cat/notes.docx", "")
    with pytest.warns(data.DataWarning, match=r"left out:\n  cat/notes\.docx$"):
        data.load(tmp_path)
    save("dog/z.czi", "")
    with pytest.raises(InputError, match=r"(?s)format that is not read.*dog/z\.czi"):
        data.load(tmp_path)
    with pytest.warns(data.DataWarning, match=r"z\.czi"):
        assert len(data.load(tmp_path, DataOptions(skip_unusable=True))) == 4


def test_a_folder_of_dicom_slices_pairs_with_its_nifti_mask(tmp_path):
    for folder in ("scans/images", "scans/masks"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("p1", "p2"):
        save_series(tmp_path / "scans/images" / name, save_nifti(tmp_path / "ct.nii", ct_values((10, 12, 6))))
        save_nifti(tmp_path / f"scans/masks/{name}.nii.gz", ball((10, 12, 6))[1])
    assert data.load(tmp_path / "scans").table["mask"].tolist() == ["masks/p1.nii.gz", "masks/p2.nii.gz"]


def test_the_decathlons_layout_gives_its_class_names(tmp_path, save, noise):
    save("task/dataset.json", '{"labels": {"background": 0, "liver": 1, "tumour": 2}}')
    for name in ["imagesTr/case_1_0000", "imagesTr/case_2_0000", "imagesTs/case_3_0000"]:
        save(f"task/{name}.png", noise())
    for name in ["case_1", "case_2"]:
        save(f"task/labelsTr/{name}.png", noise((12, 16)) % 3)
    with pytest.warns(data.DataWarning, match="case_3"):
        dataset = data.load(tmp_path / "task")
    assert (len(dataset), dataset.class_names) == (2, ("background", "liver", "tumour"))
    assert data.load(tmp_path / "task", class_names=["0", "1", "2"]).target(0).max() == 2
