"""Datasets laid out in folders: a folder for each class, or images beside their masks or points."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

import pandas as pd

from keras_condnets.data.columns import SPLITS, column_key, text_key
from keras_condnets.data.files import find_files, relative_names
from keras_condnets.data.images.source import IMAGE_SUFFIXES
from keras_condnets.data.listing import Listing, Problems
from keras_condnets.data.options import DataOptions
from keras_condnets.errors import InputError, unknown

_Row = dict[str, str]
_SHAPE_SUFFIXES = {".geojson", ".json", ".csv"}
_MASK_WORD = r"masks?|labels?|gt|ground_?truth|annotations?|seg(mentations?)?|manual\d?"
_FOLDER_NAMES = {
    "fov": re.compile(r"fov(_masks?)?"),
    "points": re.compile(r"points|dots"),
    "mask": re.compile(rf"(.+_)?({_MASK_WORD})(_.+)?|segmentationclass"),
    "image": re.compile(r"(.+_)?(images?|imgs?)(_.+)?|jpegimages"),
}
_ROLE_WORD = re.compile(rf"{_MASK_WORD}|images?|img|sat|fov|points|dots|training|train|test")
_SEPARATOR = re.compile(r"[_\-. ]")
_LAYOUTS = "Expected class/file, domain/class/file, or images/ beside masks/"


def list_folder(root: Path, options: DataOptions) -> Listing:
    """List a folder. A level of train, val and test folders gives the splits, wherever it is."""
    found = find_files(root, IMAGE_SUFFIXES | _SHAPE_SUFFIXES)
    files = [PurePosixPath(name) for name in relative_names(found, root)]
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{root} holds no images, manifest or .npz file.")
    problems = Problems(str(root))
    roles = _folder_roles({part for file in files for part in file.parts[:-1]}, options)
    if _has_siblings(files, roles):
        rows = _in_sibling_folders(files, roles, options, problems)
    elif suffix := options.mask_suffix or _mask_suffix(images):
        rows = _side_by_side(images, suffix, problems)
    else:
        rows = _in_class_folders(images, problems)
    if not rows:
        problems.check()
    return Listing(root.resolve().name, pd.DataFrame(rows).fillna(""), problems, root.absolute())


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
    for role, name in options.columns.items():
        if name and role not in _FOLDER_NAMES:
            raise InputError(f"A folder has no column {name!r}. To give each image a {role}, write a CSV manifest.")
    keys = {name: column_key(name) for name in sorted(names)}
    if "segmentationclass" in keys.values():  # Pascal VOC, whose other folders hold boxes and lists.
        unused = {"annotations", "segmentation"} - set(map(column_key, options.columns.values()))
        keys = {name: key for name, key in keys.items() if key not in unused}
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
        exact[text_key(image.stem)].append(image)
        loose[_without_role_words(text_key(image.stem))].append(image)
    paired: dict[PurePosixPath | None, list[PurePosixPath]] = defaultdict(list)
    for other in others:
        stem = text_key(other.stem)
        owners = exact.get(stem) or exact.get(_extended(stem, exact) or "") or loose.get(_without_role_words(stem), [])
        paired[owners[0] if len(owners) == 1 else None].append(other)
    return paired


def _in_sibling_folders(
    files: list[PurePosixPath], roles: dict[str, str], options: DataOptions, problems: Problems
) -> list[_Row]:
    # Files are paired among those whose folders agree, once the folder that gives the role is taken out.
    groups: dict[tuple[str, ...], dict[str, list[PurePosixPath]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        level = max((i for i, part in enumerate(file.parts[:-1]) if part in roles), default=None)
        if level is not None:
            role, name = roles[file.parts[level]], file.parts[level]
            split = [word for word in column_key(name).split("_") if word and word in SPLITS]  # As in train_images.
            wanted = role != "mask" or text_key(file.stem).endswith(text_key(options.mask_suffix or ""))
            if wanted and (role != "image" or file.suffix.lower() in IMAGE_SUFFIXES):
                groups[(*file.parts[:level], *split, *file.parts[level + 1 : -1])][role].append(file)

    if _holds_instances(groups):
        return [{"image": str(s["image"][0]), "points": str(s["mask"][0].parent)} for s in groups.values()]
    rows: list[_Row] = []
    folders = []
    for place, group in groups.items():
        found = {image: {"image": str(image)} for image in group["image"]}
        for role in sorted(set(roles.values()) - {"image"}):
            for image, partners in _pair(group["image"], group[role]).items():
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


def _suffixes(images: list[PurePosixPath]) -> dict[PurePosixPath, tuple[str, str]]:
    """For each file whose name extends another's: that other path, without extension, and what is added."""
    stems = {text_key(str(image.with_suffix(""))): image for image in images}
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
    stems = {file: text_key(str(file.with_suffix(""))) for file in files}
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
