"""The files that labelme and LabelImg save beside each image: shapes in JSON, and Pascal VOC's boxes in XML."""

import base64
import io
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely

from keras_condnets.data.images.picture import decode
from keras_condnets.data.targets.shapes import Role, Shape, Shapes, class_name, polygon, vertices
from keras_condnets.errors import InputError


def _shape(drawn: dict[str, Any]) -> Shape:
    kind, name, points = drawn.get("shape_type") or "polygon", class_name(drawn["label"]), vertices(drawn["points"])
    if kind == "mask":  # A PNG of the box that the points span.
        bitmap = np.asarray(decode(io.BytesIO(base64.b64decode(drawn["mask"]))).convert("L")) > 0
        if not bitmap.any():
            raise InputError("Its mask is empty.")
        left, top = points.min(axis=0).astype(int)
        return Shape.of_bitmap(bitmap, left, top, name)
    if kind in ("polygon", "oriented_rectangle"):
        return Shape(polygon(drawn["points"]), name)
    if kind == "rectangle":
        return Shape(shapely.box(*points.min(axis=0), *points.max(axis=0)), name)
    if kind == "circle":  # Its centre, and a point on it.
        return Shape(shapely.Point(points[0]).buffer(np.linalg.norm(points[1] - points[0]) or 1e-3), name)
    if kind in ("line", "linestrip") and len(points) > 1:
        return Shape(shapely.LineString(points), name)
    if kind == "point":
        return Shape(shapely.Point(points[0]), name)
    raise InputError(f"Expected a shape of labelme. Received: {kind!r} with {len(points)} point(s).")


def read_labelme(content: dict[str, Any]) -> Shapes:
    """Polygons with the same label and `group_id` are one object."""
    groups = defaultdict(list)

    def read(drawn: dict[str, Any]) -> list[Shape]:
        shape = _shape(drawn)
        if drawn.get("group_id") is None or shape.bitmap is not None or shape.geometry.geom_type != "Polygon":
            return [shape]
        groups[shape.name, drawn["group_id"]].append(shape.geometry)
        return []

    single = Shapes.of_each(content["shapes"], read, "shape")
    joined = [Shape(shapely.MultiPolygon(parts), name) for (name, _), parts in groups.items()]
    size = int(content.get("imageHeight") or 0), int(content.get("imageWidth") or 0)
    return Shapes.of([*single, *joined], unusable=single.unusable, size=size if all(size) else None, centred=True)


def read_voc_boxes(path: Path) -> Shapes:
    """Pascal VOC counts pixels from 1, and its boxes include their last. What it calls difficult is ignored."""
    root = ElementTree.parse(path).getroot()
    if root.tag != "annotation":
        advice = "Export COCO or GeoJSON instead"
        raise InputError(f"Of XML files, only Pascal VOC's are read, and this one starts with <{root.tag}>. {advice}.")

    def read(found: ElementTree.Element) -> list[Shape]:
        box = {side.tag: side.text for side in found.iterfind("bndbox/*")}
        corners = vertices([[float(box[f"{axis}{end}"] or "") for axis in "xy"] for end in ("min", "max")])
        role = Role.IGNORED if found.findtext("difficult", "").strip() == "1" else Role.BOX
        return [Shape(shapely.box(*corners[0] - 1, *corners[1]), class_name(found.findtext("name")), role)]

    size = tuple(round(float(root.findtext(f"size/{side}") or 0)) for side in ("height", "width"))
    return Shapes.of_each(root.iterfind("object"), read, "object", size=size if all(size) else None)
