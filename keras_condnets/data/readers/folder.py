"""Datasets laid out in folders: a folder for each class, or images beside their masks, points or annotations."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pandas as pd

from keras_condnets.data.columns import SPLITS, column_key, text_key
from keras_condnets.data.files import find_files, is_hidden, relative_names, stem_of, suffix_of
from keras_condnets.data.images.nifti import is_nifti
from keras_condnets.data.images.series import is_dicom
from keras_condnets.data.images.source import IMAGE_SUFFIXES, open_image
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.data.readers.companions import with_companions
from keras_condnets.data.targets.annotations import ANNOTATION_SUFFIXES, is_annotation
from keras_condnets.errors import InputError, naming, unknown
from keras_condnets.tasks import TASKS

_Row = dict[str, str]
_SHAPE_SUFFIXES = {*ANNOTATION_SUFFIXES, ".csv"}
_SIDECARS = (".aux.xml", ".shp.xml")
_MASK_WORD = r"masks?|labels?|gt|ground_?truth|annotations?|seg(mentations?)?|manual\d?"
_FOLDER_NAMES = {
    "fov": re.compile(r"fov(_masks?)?"),
    "points": re.compile(r"points|dots"),
    "instances": re.compile(r"instances?(_(masks?|labels?))?"),
    "mask": re.compile(rf"(.+_)?({_MASK_WORD})(_.+)?|labelst[rs]"),
    "image": re.compile(r"(.+_)?(images?|imgs?)(_.+)?|jpegimages|imagest[rs]"),
}
_ROLE_WORD = re.compile(rf"{_MASK_WORD}|images?|img|sat|fov|points|dots|instances?|training|train|test")
_SEPARATOR = re.compile(r"[_\-. ]")
_LAYOUTS = "Expected class/file, domain/class/file, images/ beside masks/, or an annotation file beside each image"
_DECATHLON = {"tr": "train", "ts": "test"}


def list_folder(root: Path, options: DataOptions, only: str | None = None) -> Listing:
    """List a folder. A level of train, val and test folders gives the splits, wherever it is.

    `only` names an image or an annotation file in it. The dataset is then that file and what goes with it.
    """
    beside = sorted(file for file in root.iterdir() if file.is_file() and not is_hidden(file.name)) if only else []
    paths = beside if any(suffix_of(file) in IMAGE_SUFFIXES for file in beside) else find_files(root)
    everything = [PurePosixPath(name) for name in relative_names(paths, root)]
    files = [x for x in everything if _is_image(root, x) or _holds_shapes(x)]
    if any(is_nifti(file.name) for file in files):  # Beside masks that are volumes, a folder of slices is one image.
        files = [*dict.fromkeys(x.parent if len(x.parts) > 2 and is_dicom(root / x) else x for x in files)]
    images = [file for file in files if not _holds_shapes(file)]
    problems = Problems(str(root / (only or "")), skip_unusable=options.skip_unusable)
    if not images:
        with_companions(pd.DataFrame({"image": []}), root, everything, DataOptions(), problems)
        problems.check()
        raise InputError(f"{root} holds no images, manifest or .npz file.")
    suffixes = _SHAPE_SUFFIXES | IMAGE_SUFFIXES if only else ANNOTATION_SUFFIXES
    layers = {role: name for role, name in options.columns.items() if suffix_of(name) in suffixes}
    if only:
        rows = _going_with(root, PurePosixPath(only), images, files, layers)
    elif layers:
        rows = _with_folders([{"image": str(x)} | layers for x in images], [x.parts[:-1] for x in images], ("domain",))
    elif _has_siblings(files, roles := _folder_roles({part for x in files for part in x.parts[:-1]}, options)):
        rows = _in_sibling_folders(root, files, roles, options, problems)
    elif suffix := options.mask_suffix or _mask_suffix(images):
        rows = _side_by_side(images, suffix, problems)
    else:
        is_dense = not options.task or TASKS[options.task].dense
        rows = _beside_annotations(root, images, files, problems) if is_dense else []
        rows = rows or _in_class_folders(images, problems)
    if not rows:
        problems.check()
        raise InputError(f"{root} holds no image with a target. {_LAYOUTS}.")
    table = pd.DataFrame(rows).fillna("")
    used = {*table.reindex(columns=list(_FOLDER_NAMES)).to_numpy().flat}
    others = [] if only else [file for file in everything if str(file) not in used and str(file.parent) not in used]
    table = with_companions(table, root, others, options, problems)
    name = stem_of(PurePosixPath(only)) if only else root.resolve().name
    return Listing(name, table, problems, root.absolute(), implied=_stated_classes(root / "dataset.json", options))


def _is_image(root: Path, file: PurePosixPath) -> bool:
    """Scanners often name DICOM files by a number alone."""
    suffix = suffix_of(file)
    return suffix in IMAGE_SUFFIXES or (not suffix[1:].isalpha() and is_dicom(root / file))


def _holds_shapes(file: PurePosixPath) -> bool:
    return suffix_of(file) in _SHAPE_SUFFIXES and not file.name.lower().endswith(_SIDECARS)


def has_mask_images(root: Path) -> bool:
    """Whether a folder of masks lies in `root`. They come before any annotation file that they were drawn from."""
    folders = (folder for folder in root.iterdir() if _FOLDER_NAMES["mask"].fullmatch(column_key(folder.name)))
    return any(suffix_of(file) in IMAGE_SUFFIXES for folder in folders for file in folder.glob("*"))


def _stated_classes(path: Path, options: DataOptions) -> dict[str, list[str]]:
    """The Decathlon maps each index to its name there, and nnU-Net each name to its index."""
    if path.is_file() and not options.mask_values and options.task in (None, "segmentation"):
        with naming(path), suppress(LookupError, TypeError, AttributeError, ValueError):
            labels = json.loads(path.read_bytes())["labels"]
            names = {str(a): b for pair in labels.items() for a, b in (pair, pair[::-1])}
            return {"classes": [names[str(index)] for index in range(len(labels))]}
    return {}


def _is_map(path: Path) -> bool:
    with suppress(InputError), open_image(path) as image:
        return bool(image.georeference)
    return False


def _annotations_of(
    root: Path, images: list[PurePosixPath], files: list[PurePosixPath]
) -> dict[PurePosixPath | None, list[PurePosixPath]]:
    """The annotation files of each image: named like it and in its folder, or else the only one, beside maps."""
    found = [file for file in files if suffix_of(file) in ANNOTATION_SUFFIXES and is_annotation(root / file)]
    if not found:
        return {}
    folders = defaultdict[PurePosixPath, tuple[list[PurePosixPath], list[PurePosixPath]]](lambda: ([], []))
    for side, some in enumerate((images, found)):
        for file in some:
            folders[file.parent][side].append(file)
    paired = defaultdict[PurePosixPath | None, list[PurePosixPath]](list)
    for image, partners in (item for both in folders.values() for item in _pair(*both).items()):
        paired[image] += partners
    in_one_folder = len({image.parent for image in images}) == 1
    if len(found) == 1 and None in paired and in_one_folder and (len(images) == 1 or _is_map(root / images[0])):
        return dict.fromkeys(images, found)
    return paired


def _beside_annotations(
    root: Path, images: list[PurePosixPath], files: list[PurePosixPath], problems: Problems
) -> list[_Row]:
    paired = _annotations_of(root, images, files)
    annotated = [image for image in images if image in paired]
    if not annotated or (len(annotated) < len(images) / 2 and len({image.parent for image in images}) > 1):
        return []
    problems.add_unusable("Annotation files whose name fits no single image", paired.get(None, []), "rename them")
    advice = "if they show no object, save one without shapes"
    problems.add_unusable("Images without an annotation file", [x for x in images if x not in paired], advice)
    several = [f"{image}: {', '.join(map(str, paired[image]))}" for image in annotated if len(paired[image]) > 1]
    problems.add_all("Images with several annotation files (join them, or choose in a manifest)", several, str)
    rows = [{"image": str(image), "mask": str(paired[image][0])} for image in annotated]
    folders = [image.parts[:-1] for image in annotated]
    return _with_folders(rows, folders, ("domain",) if len(set(folders)) < len(rows) else ())


def _going_with(
    root: Path, file: PurePosixPath, images: list[PurePosixPath], files: list[PurePosixPath], layers: _Row
) -> list[_Row]:
    """An image with its annotation file, or an annotation file with its image or all the maps beside it."""
    if file in images:
        found = [] if layers else _annotations_of(root, [file], [x for x in files if len(x.parts) == 1]).get(file, [])
        if not layers and len(found) != 1:
            raise InputError(f"{root / file} is one image. Name its mask or annotations with --column mask=FILE.")
        return [{"image": str(file)} | (layers or {"mask": str(found[0])})]
    owners = [image for image in _pair([x for x in images if len(x.parts) == 1], [file]) if image]
    owners = owners or (images if len(images) == 1 else [image for image in images if _is_map(root / image)])
    if not owners:
        raise InputError(f"{root / file}: Beside it is no image of its name, and no map. Pair them in a manifest.")
    return [{"image": str(image), "mask": str(file)} for image in owners]


def _describe(folders: list[tuple[str, ...]], levels: tuple[str, ...]) -> list[_Row]:
    """Name each file's folders: "split" for a level with only such names, and `levels` for the rest, from the top."""
    depth = min(map(len, folders), default=0)
    # A whole level, since one class of many can be called "train".
    split = next((i for i in range(depth) if all(text_key(parts[i]) in SPLITS for parts in folders)), None)
    rows = []
    for parts in folders:
        rest = [part for i, part in enumerate(parts) if i != split]
        row = dict(zip(levels, rest, strict=False)) | {"depth": str(len(rest))}
        rows.append(row if split is None else row | {"split": parts[split]})
    return rows


def _in_class_folders(images: list[PurePosixPath], problems: Problems) -> list[_Row]:
    nested = [image for image in images if len(image.parts) > 1]
    described = _describe([image.parts[:-1] for image in nested], ("domain", "label"))
    usual = max((depths := Counter(row["depth"] for row in described)), key=depths.__getitem__, default="0")
    if usual not in ("1", "2"):
        raise InputError(f"{problems.source}: {_LAYOUTS}. Received: files such as {images[len(images) // 2]}")
    kind = f"Images that are not at {'domain/' * (usual == '2')}class/file, as most are"
    problems.add_all(kind, [image for image in images if len(image.parts) == 1], str)
    rows = []
    for image, row in zip(nested, described, strict=True):
        if row.pop("depth") != usual:
            problems.add(kind, str(image))
        else:
            rows.append({"image": str(image), "label": row.pop("label" if usual == "2" else "domain")} | row)
    return rows


def _with_folders(rows: list[_Row], folders: list[tuple[str, ...]], levels: tuple[str, ...]) -> list[_Row]:
    described = _describe(folders, levels)
    return [row | {k: v for k, v in more.items() if k != "depth"} for row, more in zip(rows, described, strict=True)]


def _folder_roles(names: Iterable[str], options: DataOptions) -> dict[str, str]:
    """The role of each folder name that has one. `columns` can name the folder for a role."""
    keys = {name: column_key(name) for name in sorted(names)}
    chosen = {role: column_key(name) for role, name in options.columns.items() if role in _FOLDER_NAMES}
    for key in chosen.values():
        if key and key not in keys.values():
            raise unknown("folder", key, keys)
    roles = {}
    for name, key in keys.items():
        guessed = [role for role, pattern in _FOLDER_NAMES.items() if pattern.fullmatch(key)][:1]
        fitting = [role for role in chosen if chosen[role] == key] or [role for role in guessed if role not in chosen]
        if fitting:
            roles[name] = fitting[0]
    return roles


def _has_siblings(files: list[PurePosixPath], roles: Mapping[str, str]) -> bool:
    """Whether a folder of images lies beside one of targets. In images/with_mask/, that is a class."""
    beside = defaultdict(set)
    for folder in {parent for leaf in {file.parent for file in files} for parent in (leaf, *leaf.parents)}:
        if folder.name in roles:
            beside[folder.parent].add(roles[folder.name])
    return any("image" in found and len(found) > 1 for found in beside.values())


def _without_role_words(stem: str) -> str:
    return "_".join(word for word in _SEPARATOR.split(stem) if not _ROLE_WORD.fullmatch(word))


def _extended(stem: str, stems: Mapping[str, object]) -> str | None:
    """The longest of `stems` to which `stem` adds a word. A number would make it the name of another image."""
    cuts = [match.start() for match in _SEPARATOR.finditer(stem)][::-1]
    return next((stem[:cut] for cut in cuts if stem[:cut] in stems and not stem[cut + 1 :].isdecimal()), None)


def _pair(images: list[PurePosixPath], others: list[PurePosixPath]) -> dict[PurePosixPath | None, list[PurePosixPath]]:
    """The `others` of each image, by name: the same, the same with a suffix, or the same but for words like "mask".

    Those that belong to no image are under None.
    """
    exact, loose = defaultdict(list), defaultdict(list)
    for image in images:
        stem = text_key(stem_of(image))
        if column_key(image.parent.name) in ("imagestr", "imagests"):  # nnU-Net numbers the channels.
            stem = stem.removesuffix("_0000")
        exact[stem].append(image)
        loose[_without_role_words(stem)].append(image)
    paired: dict[PurePosixPath | None, list[PurePosixPath]] = defaultdict(list)
    for other in others:
        stem = text_key(stem_of(other))
        owners = exact.get(stem) or exact.get(_extended(stem, exact) or "") or loose.get(_without_role_words(stem), [])
        paired[owners[0] if len(owners) == 1 else None].append(other)
    return paired


def _in_sibling_folders(
    root: Path, files: list[PurePosixPath], roles: dict[str, str], options: DataOptions, problems: Problems
) -> list[_Row]:
    # Files are paired among those whose folders agree, once the folder that gives the role is taken out.
    groups: dict[tuple[str, ...], dict[str, list[PurePosixPath]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        level = max((i for i, part in enumerate(file.parts[:-1]) if part in roles), default=None)
        if level is not None:
            role, name = roles[file.parts[level]], file.parts[level]
            split = [word for word in column_key(name).split("_") if word and word in SPLITS]  # As in train_images.
            if part := re.fullmatch("(?:images|labels)(t[rs])", name.lower()):
                split = [_DECATHLON[part[1]]]
            wanted = role != "mask" or text_key(stem_of(file)).endswith(text_key(options.mask_suffix or ""))
            if wanted and (role != "image" or not _holds_shapes(file)):
                groups[(*file.parts[:level], *split, *file.parts[level + 1 : -1])][role].append(file)

    if _holds_instances(groups):
        return [{"image": str(s["image"][0]), "points": str(s["mask"][0].parent)} for s in groups.values()]
    rows: list[_Row] = []
    folders = []
    for place, group in groups.items():
        if "test" in place and group.keys() == {"image"} and len(groups) > 1:  # Challenges withhold these targets.
            continue
        found = {image: {"image": str(image)} for image in group["image"]}
        for role in sorted(set(roles.values()) - {"image"}):
            paired = _pair(group["image"], group[role])
            is_layer = len(group[role]) == 1 and suffix_of(group[role][0]) in ANNOTATION_SUFFIXES and None in paired
            if is_layer and found and _is_map(root / group["image"][0]):
                paired = dict.fromkeys(found, group[role])
            for image, partners in paired.items():
                if image is None:
                    problems.add_all(f"Files whose name fits no single image, among the {role} files", partners, str)
                    continue
                if len(partners) > 1:
                    kind = f"Images with several {role} files (choose with `mask_suffix` or --column {role}=FOLDER)"
                    problems.add(kind, f"{image}: {', '.join(map(str, partners[:4]))}")
                found[image][role] = str(partners[0])
        rows += found.values()
        folders += [place] * len(found)
    # If every image has a folder of its own, the folders are not domains.
    return _with_folders(rows, folders, ("domain",) if len(set(folders)) < len(rows) else ())


def _holds_instances(groups: Mapping[tuple[str, ...], Mapping[str, list[PurePosixPath]]]) -> bool:
    """Whether each image has a folder of its own, with a mask for each object: the layout of DSB 2018."""
    alone = all(len(group["image"]) == 1 and group["mask"] for group in groups.values())
    return alone and len(groups) > 1 and any(len(group["mask"]) > 2 for group in groups.values())


def _bare(file: PurePosixPath) -> str:
    return str(file.parent / stem_of(file))


def _suffixes(images: list[PurePosixPath]) -> dict[PurePosixPath, tuple[str, str]]:
    """For each file whose name extends another's: that other path, without extension, and what is added."""
    stems = {text_key(_bare(image)): image for image in images}
    bases = {image: (stem, _extended(stem, stems)) for stem, image in stems.items()}
    return {
        image: (base, stem[len(base) :])
        for image, (stem, base) in bases.items()
        if base and "/" not in stem[len(base) :]
    }


def _mask_suffix(images: list[PurePosixPath]) -> str | None:
    """What the names of masks add to those of their images, if a good part of the files look like such masks."""
    counts = Counter(suffix for _, suffix in _suffixes(images).values())
    common = [suffix for suffix, count in counts.items() if count >= len(images) / 5]
    # Of two observers, as in CHASE_DB1, the first is the customary reference.
    likely = [suffix for suffix in common if re.fullmatch(rf".(1st.*|{_MASK_WORD})", suffix)]
    if len(likely) == 1:
        return likely[0]
    if likely or (common and all(len(image.parts) == 1 for image in images)):
        raise InputError(f"Files that end in {' or '.join(common)} could be the masks. Choose with `mask_suffix`.")
    return None


def _side_by_side(files: list[PurePosixPath], suffix: str, problems: Problems) -> list[_Row]:
    suffix = text_key(suffix)
    stems = {file: text_key(_bare(file)) for file in files}
    masks = {stem.removesuffix(suffix).rstrip("_-. "): file for file, stem in stems.items() if stem.endswith(suffix)}
    if not masks:
        raise InputError(f"{problems.source}: No file's name ends in {suffix!r}, the `mask_suffix`.")
    # Other files that extend an image's name, such as a second observer's masks, are not images.
    extras = {file for file, (base, _) in _suffixes(files).items() if base in masks and stems[file] not in masks}
    images = [file for file in files if file not in extras and not stems[file].endswith(suffix)]
    lonely = sorted(masks.keys() - {stems[image] for image in images})
    problems.add_all("Masks without an image", lonely, lambda stem: str(masks[stem]))
    rows = [{"image": str(image), "mask": str(masks.get(stems[image], ""))} for image in images]
    return _with_folders(rows, [image.parts[:-1] for image in images], ("domain",))
