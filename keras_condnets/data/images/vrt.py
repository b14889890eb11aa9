"""GDAL's virtual rasters: mosaics, stacks of bands and warped views of other files.

A VRT can name servers and hold code. So GDAL gets a copy that has only known elements, and only checked local sources.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from keras_condnets.data.images.raster import RasterImage, open_gdal
from keras_condnets.data.images.stored import Format, StoredImage, version_of
from keras_condnets.errors import InputError, naming

MAX_BYTES, MAX_NESTING = 2**27, 4
_SOURCES = ("sourcefilename", "sourcedataset")
_SYSTEMS = ("srs", "sourcesrs", "targetsrs", "projection")
_KNOWN = {
    *_SOURCES,
    *_SYSTEMS,
    *"""vrtdataset rasterxsize rasterysize geotransform dataaxistosrsaxismapping coordinateepoch gcplist gcp id info
    pixel line x y z metadata domain mdi key maskband vrtrasterband datatype band blockxsize blockysize description
    colorinterp colortable entry c1 c2 c3 c4 nodatavalue hidenodatavalue offset scale unittype simplesource
    complexsource averagedsource nodatafrommasksource maskvaluethreshold remappedvalue resampling name relativetovrt
    shared sourceband sourceproperties srcrect dstrect xoff yoff xsize ysize nodata usemaskband scaleoffset scaleratio
    exponent srcmin srcmax dstmin dstmax lut colortablecomponent subclass gdalwarpoptions warpmemorylimit resamplealg
    workingdatatype option transformer approxtransformer maxerror basetransformer genimgprojtransformer srcgeotransform
    srcinvgeotransform dstgeotransform dstinvgeotransform reprojecttransformer reprojectiontransformer options bandlist
    bandmapping src dst srcnodatareal srcnodataimag dstnodatareal dstnodataimag srcalphaband dstalphaband cutline
    cutlineblenddist""".split(),  # noqa: SIM905
}
"""Of elements and attributes alike, in lower case, since GDAL takes either for the other in any case."""
_NEEDLESS = ("overview", "overviewlist", "histograms", "categorynames", "gdalrasterattributetable", "openoptions")
_SUBCLASSES = ("vrtsourcedrasterband", "vrtwarpeddataset", "vrtwarpedrasterband")
_SYSTEM = re.compile(r"\s*(\w+\[.*|\w+:[\d+]+\s*|\+proj=[^/\\]*|)", re.DOTALL)
_STARTS = {
    (".tif", ".tiff"): rb"II[*+]\0|MM\0[*+]",
    (".jp2",): rb"\0\0\0\x0cjP  ",
    (".png",): rb"\x89PNG\r\n\x1a\n\0",
    (".jpg", ".jpeg"): rb"\xff\xd8\xff.{0,12}\0",
}
"""GDAL chooses a source's driver by its suffix and by the text before its first zero byte."""
_FLATTEN = "If you trust it, convert it with gdal_translate."


class Checked(NamedTuple):
    text: str
    files: tuple[Path, ...]
    """Every file that it reads, at any depth."""


def is_vrt(path: Path) -> bool:
    return path.suffix.lower() == ".vrt"


def checked(path: Path) -> Checked:
    nested = filter(is_vrt, _cached(*version_of(path)).files[1:])
    return _cached(*version_of(path), *map(version_of, nested))


@lru_cache(maxsize=4)  # Every window of a mosaic asks for it.
def _cached(path: Path, *versions: object) -> Checked:
    return _check(path, 0)


def _check(path: Path, depth: int) -> Checked:
    if depth > MAX_NESTING or (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"A VRT may have {MAX_BYTES >> 20} MiB, and be nested {MAX_NESTING} deep. {_FLATTEN}")
    if (root := ElementTree.fromstring(path.read_bytes().strip())).tag != "VRTDataset":
        raise InputError(f"Expected a raster VRT. Received: <{root.tag:.60}>")
    sources: dict[Path, Checked] = {}
    for parent in root.iter():
        parent[:] = [child for child in parent if not _is_needless(child)]
        for name, value in [(parent.tag, parent.text or ""), *parent.attrib.items()]:
            _require_known(name, value)
        if any(name.lower() in _SOURCES for name in parent.attrib):
            raise InputError(f"Expected each source in an element of its own. {_FLATTEN}")
    for parent in [*root.iter()]:
        for element in [child for child in parent if child.tag.lower() in _SOURCES]:
            if (file := _located(element, path.parent)) not in sources:
                with naming(f"Its source {file}"):
                    sources[file] = _source(file, depth)
            element.clear()
            element.text = sources[file].text
            if (size := size + len(element.text)) > MAX_BYTES:
                raise InputError(f"With the VRTs that it names, it has over {MAX_BYTES >> 20} MiB. {_FLATTEN}")
            # A source's overviews are further files, and often of nearest neighbours.
            options = ElementTree.SubElement(parent, "OpenOptions")
            ElementTree.SubElement(options, "OOI", key="OVERVIEW_LEVEL").text = "NONE"
    files = dict.fromkeys(file for source in sources.values() for file in source.files)
    return Checked(ElementTree.tostring(root, "unicode"), (path, *files))


def _is_needless(element: ElementTree.Element) -> bool:
    tag, domain = element.tag.lower(), element.get("domain", "")
    return tag in _NEEDLESS or (tag == "metadata" and domain not in ("", "IMAGE_STRUCTURE", "RPC"))


def _require_known(name: str, value: str) -> None:
    key = name.lower()
    if key not in _KNOWN:
        raise InputError(f"It uses {name:.60}, which is not read. {_FLATTEN}")
    if (
        (key == "subclass" and value.lower() not in _SUBCLASSES)
        or (key == "domain" and value not in ("", "IMAGE_STRUCTURE", "RPC"))
        or (key in _SYSTEMS and not _SYSTEM.fullmatch(value))
    ):
        raise InputError(f"It uses the {name} {value!r:.60}, which is not read. {_FLATTEN}")


def _located(element: ElementTree.Element, folder: Path) -> Path:
    written = (element.text or "").strip()
    if re.search(r"^[/\\]vsi|^[/\\]{2}|^\w{2,}:|<", written):
        # Without what follows a question mark or precedes an at sign, which may be a key.
        shown = re.sub(r"//[^/]*@|\?.*", "", written)
        raise InputError(f"Only local files can be the sources of a VRT. Received: {shown!r:.150}. Download it first.")
    path = Path(written.replace("\\", "/"))
    is_relative = any(key.lower() == "relativetovrt" and value != "0" for key, value in element.attrib.items())
    return folder / path if is_relative or not path.exists() else path.absolute()


def _source(file: Path, depth: int) -> Checked:
    if not file.is_file():
        raise InputError("No such file.")
    if is_vrt(file):
        return _check(file, depth + 1)
    with file.open("rb") as opened:
        start = opened.read(32)
    expected = next((pattern for suffixes, pattern in _STARTS.items() if file.suffix.lower() in suffixes), None)
    if not expected or not re.match(expected, start, re.DOTALL) or "<" in str(file):
        raise InputError(f"Expected a TIFF, JPEG 2000, PNG, JPEG or VRT file. {_FLATTEN}")
    return Checked(str(file), (file,))


@contextmanager
def _open(path: Path, page: int) -> Iterator[StoredImage]:
    with open_gdal(checked(path).text, "VRT") as raster:
        yield RasterImage(raster)


VRT = Format((".vrt",), lambda path, _: is_vrt(path), _open)
