"""COCO's JSON: polygons, run lengths and boxes for many images in one file."""

import re
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import shapely

from keras_condnets.data.files import tails
from keras_condnets.data.images.stored import MAX_WHOLE_PIXELS
from keras_condnets.data.targets.shapes import Role, Shape, Shapes, class_name, polygon, vertices
from keras_condnets.errors import InputError, import_extra

_PACKED_COUNTS = re.compile(r"[0-o]*[0-O]")

warnings.filterwarnings("ignore", "__array__ implementation doesn't accept a copy", module="pycocotools")


class Coco:
    """A file's annotations by image. They become shapes only when their image is asked for."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.images: list[dict[str, Any]] = content["images"]
        self._classes = {str(each["id"]): class_name(each["name"]) for each in content.get("categories", [])}
        self._annotations, self._by_name = defaultdict(list), defaultdict(list)
        for annotation in (annotations := content.get("annotations", [])):
            self._annotations[str(annotation["image_id"])].append(annotation)
        for image in self.images:
            for dropped, tail in enumerate(tails(image["file_name"])):
                self._by_name[tail].append((dropped, image))
        ids = {str(image["id"]) for image in self.images}
        if len(ids) < len(self.images):
            raise InputError("Several of its images have the same id, as when two files are joined. Renumber them.")
        if annotations and "segments_info" in annotations[0]:
            raise InputError("COCO's panoptic files are not read. Use the file of instances.")
        self.orphans = [key for key in self._annotations if key not in ids]
        """The ids of images that have annotations, and that the file does not list."""
        self.has_outlines = not annotations or any(annotation.get("segmentation") for annotation in annotations)
        self._has_crowds = not all(map(_is_crowd, annotations))

    def entry(self, path: str) -> dict[str, Any]:
        """The listed image whose name has the most in common with the end of this path."""
        found = next((self._by_name[tail] for tail in tails(path) if tail in self._by_name), [])
        fewest = min((dropped for dropped, _ in found), default=0)
        entries: list[dict[str, Any]] = [entry for dropped, entry in found if dropped == fewest]
        if len(entries) != 1:
            raise InputError(f"It lists {len(entries) or 'no'} images named {tails(path)[-1]}.")
        return entries[0]

    def shapes(self, entry: dict[str, Any]) -> Shapes:
        size = int(entry.get("height") or 0), int(entry.get("width") or 0)
        annotations = self._annotations.get(str(entry["id"]), [])
        if any(isinstance(annotation.get("segmentation"), dict) for annotation in annotations):
            import_extra("pycocotools", "coco")
        stated = size if all(size) else None
        return Shapes.of_each(annotations, lambda each: [self._shape(each, size)], "annotation", size=stated)

    def _shape(self, annotation: dict[str, Any], size: tuple[int, int]) -> Shape:
        if (name := self._classes.get(category := str(annotation["category_id"]))) is None:
            raise InputError(f"Its category_id {category} is not among the categories.")
        # CVAT, which adds `attributes`, calls every painted mask a crowd. Some converters do so with all run lengths.
        is_crowd = _is_crowd(annotation) and self._has_crowds and "attributes" not in annotation
        role, outline = Role.CROWD if is_crowd else Role.OBJECT, annotation.get("segmentation")
        if isinstance(outline, dict):
            return Shape.of_bitmap(*_from_run_lengths(outline, size), name, role)
        if not outline:
            corner, sides = vertices([annotation["bbox"][:2], annotation["bbox"][2:]])
            return Shape(shapely.box(*corner, *corner + sides), name, Role.IGNORED if is_crowd else Role.BOX)
        rings = [np.reshape(ring, (-1, 2)) for ring in (outline if isinstance(outline[0], list) else [outline])]
        # Tracing a mask leaves specks of one or two corners beside the outline. They have no area.
        parts = [polygon(ring) for ring in [ring for ring in rings if len(ring) > 2] or rings]
        return Shape(parts[0] if len(parts) == 1 else shapely.multipolygons(parts), name, role)


def _is_crowd(annotation: dict[str, Any]) -> bool:
    return annotation.get("iscrowd") in (1, "1")


def _from_run_lengths(runs: dict[str, Any], size: tuple[int, int]) -> tuple[Any, int, int]:
    """The bitmap within its bounds, and their left and top. pycocotools trusts its input, so that is vetted first."""
    from pycocotools import mask

    (height, width), counts = map(int, runs["size"]), runs["counts"]
    if not (min(height, width) > 0 and height * width <= MAX_WHOLE_PIXELS) or (all(size) and (height, width) != size):
        raise InputError(f"Its run lengths are for {width} x {height} pixels, and its image has {size[1]} x {size[0]}.")
    if isinstance(counts, str):
        packed = {"size": [height, width], "counts": counts} if _PACKED_COUNTS.fullmatch(counts) else None
    else:
        listed = {"size": [height, width], "counts": (counts := [*map(int, counts)])}
        packed = mask.frPyObjects(listed, height, width) if sum(counts) == height * width and min(counts) >= 0 else None
    if packed:
        decoded, (left, top, columns, rows) = mask.decode(packed), mask.toBbox(packed).astype(int).tolist()
        bitmap = decoded[top : top + rows, left : left + columns] > 0
        if 0 < np.count_nonzero(bitmap) == mask.area(packed):
            return bitmap, left, top
    raise InputError(f"Its run lengths are empty, or do not add up to {width} x {height} pixels.")
