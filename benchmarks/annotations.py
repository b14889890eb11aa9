"""Reading annotation files, beside each format's own library, at a usual size and at ten times that.

    python benchmarks/annotations.py

Both sides go from the file to a mask for every image, or to a table. No image is decoded.
"""

import contextlib
import gc
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyogrio
import shapely
from pycocotools import mask
from pycocotools.coco import COCO
from rasterio import Affine
from rasterio.crs import CRS
from rasterio.features import rasterize
from rasterio.warp import transform, transform_geom
from timing import print_table

from keras_condnets.data import DataOptions, Georeference, Listing, Problems
from keras_condnets.data.readers.manifest import list_manifest
from keras_condnets.data.targets.annotations import Annotations

RANDOM = np.random.default_rng(0)
PHOTO, MAP = (480, 640), (2048, 2048)
PLACE = Georeference(CRS.from_epsg(32633), Affine(0.3, 0, 5e5, 0, -0.3, 5e6))


def rings(count, size, radius):
    angles = np.linspace(0, 2 * np.pi, 24)[:, None] - [0, np.pi / 2]
    return (RANDOM.uniform(radius, np.subtract(size[::-1], radius), (count, 1, 2)) + radius * np.cos(angles)).round(2)


def ours(path, images, size, georeference=None):
    listing = Listing("", pd.DataFrame({"image": images, "mask": path.name}), Problems(""), path.parent)
    annotations = Annotations(listing, DataOptions(), "mask")
    for position in range(len(images)):
        annotations.place("mask", position, size, georeference, None).draw(size)


def coco(path, scale, runs=False):
    images = [{"id": i, "file_name": f"{i}.jpg", "height": PHOTO[0], "width": PHOTO[1]} for i in range(100 * scale)]
    annotations = []
    for i, ring in enumerate(rings(8 * len(images), PHOTO, 40)):
        outline = [ring.ravel().tolist()]
        if runs:
            outline = {"size": PHOTO, "counts": mask.frPyObjects(outline, *PHOTO)[0]["counts"].decode()}
        annotations.append({"id": i, "image_id": i // 8, "category_id": 1, "segmentation": outline})
    categories = [{"id": 1, "name": "a"}]
    (path := path.with_suffix(".json")).write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )

    def theirs():
        with contextlib.redirect_stdout(io.StringIO()):
            found = COCO(path)
        for each in found.imgToAnns.values():
            np.max([found.annToMask(annotation) * annotation["category_id"] for annotation in each], axis=0)

    return f"{len(annotations):,} objects", lambda: ours(path, [x["file_name"] for x in images], PHOTO), theirs


def geojson(path, scale):
    properties = {"objectType": "cell", "classification": {"name": "a"}}
    shapes = [{"type": "Polygon", "coordinates": [ring.tolist()]} for ring in rings(5000 * scale, MAP, 4)]
    features = [{"type": "Feature", "geometry": shape, "properties": properties} for shape in shapes]
    (path := path.with_suffix(".geojson")).write_text(json.dumps({"type": "FeatureCollection", "features": features}))

    def theirs():
        rasterize(shapely.from_wkb(pyogrio.raw.read(path)[2]), MAP)

    return f"{len(shapes):,} objects", lambda: ours(path, ["a"], MAP), theirs


def gis(path, scale, suffix):
    def to_degrees(xy):
        return np.transpose(transform(PLACE.crs, "EPSG:4326", *PLACE.to_map(xy).T))

    shapes = shapely.to_wkb(shapely.transform(shapely.polygons(rings(5000 * scale, MAP, 4)), to_degrees))
    names, path = np.full(len(shapes), "a", object), path.with_suffix(suffix)
    pyogrio.raw.write(path, shapes, [names], ["class"], geometry_type="Polygon", crs="EPSG:4326")

    def theirs():
        found = list(shapely.from_wkb(pyogrio.raw.read(path)[2]))
        rasterize(transform_geom("EPSG:4326", PLACE.crs, found), MAP, transform=PLACE.transform)

    return f"{len(shapes):,} objects", lambda: ours(path, ["a"], MAP, PLACE), theirs


def workbook(path, scale):
    sheet = (book := openpyxl.Workbook()).active
    for row in [("image", "label", "patient"), *((f"{i}.png", "ab"[i % 2], i // 9) for i in range(3000 * scale))]:
        sheet.append(row)
    book.save(path := path.with_suffix(".xlsx"))
    return f"{3000 * scale:,} rows", lambda: list_manifest(path, DataOptions()), lambda: pd.read_excel(path)


CASES = {
    ("COCO polygons", "pycocotools"): coco,
    ("COCO run lengths", "pycocotools"): lambda *given: coco(*given, runs=True),
    ("GeoJSON", "pyogrio, rasterio"): geojson,
    ("Shapefile in another CRS", "pyogrio, rasterio"): lambda *given: gis(*given, ".shp"),
    ("GeoPackage in another CRS", "pyogrio, rasterio"): lambda *given: gis(*given, ".gpkg"),
    ("`.xlsx`", "`pandas.read_excel`"): workbook,
}


def seconds(action, repeats):
    gc.collect()
    gc.freeze()  # Or whichever run sets off a full collection pays for walking all of TensorFlow's objects.
    start = time.process_time()
    for _ in range(repeats):
        action()
    return (time.process_time() - start) / repeats


def rows():
    for (title, library), case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            size, *small = case(Path(folder, "small"), 1)
            for action in small:
                action()
            own, theirs = (seconds(action, 3) for action in small)
            large, its = (seconds(action, 1) for action in case(Path(folder, "large"), 10)[1:])
        yield title, library, size, f"{own:.2f}", f"{own / theirs:.1f}", f"{large / own:.1f}", f"{large / its:.1f}"


if __name__ == "__main__":
    header = ["File", "Beside", "Size", "CPU seconds", "Times as long", "Growth at 10x the size", "Times as long"]
    print_table(header, rows())
