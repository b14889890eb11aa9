"""TIFF stacks. ImageJ and OME-TIFF give each channel a page of its own, and here such pages become one image."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

_PAGES = "JOINED_PAGES"


class Channels(NamedTuple):
    number: int
    stride: int
    """How many pages lie between one channel of an image and its next."""

    def pages_of(self, image: int) -> range:
        block, offset = divmod(image, self.stride)
        first = block * self.number * self.stride + offset
        return range(first, first + self.number * self.stride, self.stride)


def page_name(path: Path, page: int) -> str:
    """What GDAL calls a TIFF's zero-based `page`."""
    return f"GTIFF_DIR:{page + 1}:{path}"


def count_pages(raster: Any) -> int:
    """How many images a TIFF stack has. A page of another size, such as a thumbnail, ends the stack."""
    size = f"({raster.width}P x {raster.height}L x "
    pages = raster.tags(ns="SUBDATASETS")
    count = int(raster.tags().get(_PAGES, 1)) if raster.driver == "VRT" else 1
    while size in pages.get(f"SUBDATASET_{count + 1}_DESC", ""):
        count += 1
    return count


def paged_channels(raster: Any) -> Channels | None:
    """How the file's description says that its pages hold channels, if it does and they are all in this file."""
    description = raster.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
    if found := re.match(r"ImageJ=.*^channels=(\d+)", description, re.DOTALL | re.MULTILINE):
        channels, pages = Channels(int(found[1]), 1), int(found[1])
    elif found := re.search(r"""<(?:\w+:)?Pixels\s[^>]*DimensionOrder=["']XY([ZT]*)C[^>]*""", description):
        sizes = {axis: int(size) for axis, size in re.findall(r"""\sSize([CZT])=["'](\d+)""", found[0])}
        channels = Channels(sizes.get("C", 1), math.prod(sizes.get(axis, 1) for axis in found[1]))
        pages = math.prod(sizes.values())
    else:
        return None
    return channels if raster.count == 1 and pages >= channels.number > 1 and count_pages(raster) % pages == 0 else None


def joined(raster: Any, path: Path, channels: Channels, image: int) -> str:
    """A virtual raster, in GDAL's XML, whose bands are the channels of the stack's zero-based `image`."""
    from rasterio.dtypes import dtype_rev, typename_fwd

    root = Element("VRTDataset", rasterXSize=str(raster.width), rasterYSize=str(raster.height))
    metadata = SubElement(root, "Metadata")
    resolution = {key: value for key, value in raster.tags().items() if "RESOLUTION" in key}
    for key, value in (resolution | {_PAGES: count_pages(raster) // channels.number}).items():
        SubElement(metadata, "MDI", key=key).text = str(value)
    for page in channels.pages_of(image):
        band = SubElement(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[raster.dtypes[0]]])
        SubElement(SubElement(band, "SimpleSource"), "SourceFilename").text = page_name(path, page)
    return tostring(root, "unicode")
