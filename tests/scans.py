"""Made-up volumes, and the files that hold them."""

import nibabel
import numpy as np
import pydicom

PATIENT = "Doe^Jane"


def ball(shape, seed=0):
    """Noisy values with a bright ellipsoid off the centre, and its mask."""
    random = np.random.default_rng(seed)
    centre = random.uniform(0.4, 0.6, 3)
    distance = sum((axis / n - middle) ** 2 for axis, n, middle in zip(np.indices(shape), shape, centre, strict=True))
    mask = (distance < random.uniform(0.2, 0.28) ** 2).astype(np.uint8)
    return (100 + 100 * mask + random.normal(0, 8, shape)).astype(np.float32), mask


def ct_values(shape, seed=0):
    """The same in Hounsfield units, with air and fat on one side."""
    values = (ball(shape, seed)[0] - 80).round().astype(np.int16)
    values[0], values[1] = -1000, -100
    return values


def save_nifti(path, values, spacing=(1, 1, 1)):
    image = nibabel.Nifti1Image(values, nibabel.affines.from_matvec(np.diag(spacing).astype(float), [-20, 7, 3]))
    image.header["descrip"] = PATIENT
    nibabel.save(image, path)
    return path


def reoriented(path, name, orientation):
    nibabel.save(nibabel.load(path).as_reoriented(orientation), path.with_name(name))
    return path.with_name(name)


def save_series(folder, nifti, slices=None, uid="1.2.3"):
    """A NIfTI file in RAS order as a scanner would give it, with no suffixes, and names and numbers in no order."""
    folder.mkdir(exist_ok=True)
    image = nibabel.load(nifti)
    values, (across, down, _) = np.asarray(image.dataobj), image.header.get_zooms()
    for number, k in enumerate(np.random.default_rng(0).permutation(slices or values.shape[2])):
        file = pydicom.Dataset()
        file.SOPClassUID, file.SeriesInstanceUID, file.Modality = pydicom.uid.CTImageStorage, uid, "CT"
        file.set_pixel_data((values[::-1, ::-1, k].T + 1024).astype("u2"), "MONOCHROME2", 16)
        file.RescaleSlope, file.RescaleIntercept, file.InstanceNumber = 1, -1024, number
        corner = nibabel.affines.apply_affine(image.affine, [values.shape[0] - 1, values.shape[1] - 1, k])
        file.ImagePositionPatient = [f"{x:.4f}" for x in corner * [-1, -1, 1]]
        file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], [f"{down:.4f}", f"{across:.4f}"]
        file.PatientName = file.PatientID = PATIENT
        file.save_as(folder / f"{uid}.{number}", enforce_file_format=True)
    return folder
