"""Taking a list of images through reading, the model and writing, so that one bad file costs only its own result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from keras_condnets.data.dataset import digest
from keras_condnets.data.images import naming
from keras_condnets.errors import InputError
from keras_condnets.files import sha256
from keras_condnets.inference import formats
from keras_condnets.inference.answers import Answer, Label
from keras_condnets.inference.dense import Mask, Points
from keras_condnets.inference.folder import Entry, Folder
from keras_condnets.inference.inputs import TABLE, Item
from keras_condnets.inference.patches import PatchMap, needs_map
from keras_condnets.inference.predictor import Predictor
from keras_condnets.inference.reading import Reading
from keras_condnets.inference.results import Prediction
from keras_condnets.inference.sources import Source, opened
from keras_condnets.inference.steps import Step, Steps, run_overlapped, then
from keras_condnets.tasks.task import Array, require_probabilities

ANSWERS: dict[str, type[Answer]] = {"classification": Label, "segmentation": Mask, "detection": Points}
SAMPLING = 7
"""Every so many rows and columns of a map are checked for being probabilities. All would slow a small model."""
SIDECARS = (".aux.xml", ".msk")
WORLD_FILES = (".tfw", ".tifw", ".wld")


@dataclass
class Job:
    """See `predict` for the fields. `run` fills `results` and `failures`, in the order of the images."""

    predictor: Predictor
    reading: Reading
    extras: list[str]
    patches: bool | None
    folder: Folder | None
    advance: Callable[[float], None]
    """Told how much of an image has just been done."""
    results: dict[Item, Prediction] = field(default_factory=dict, init=False)
    failures: dict[Item, str] = field(default_factory=dict, init=False)
    leftovers: list[Path] = field(default_factory=list, init=False)
    _unfinished: ExitStack = field(default_factory=ExitStack, init=False)
    _keys: dict[Item, str] = field(default_factory=dict, init=False)

    def run(self, items: Sequence[Item]) -> None:
        if (folder := self.folder) is None:
            self._run(items)
            return
        self._keys = {item: folder.key(item.path) if item.path else item.name for item in items}
        claims = {item.name: [key] for item, key in self._keys.items()}
        tables = {} if self.predictor.task.dense else {TABLE: list(self._keys.values())}
        with folder.claimed(claims | tables):
            folder.check_free(f"{name}.csv" for name in tables)
            self._run(items)
            if tables:
                self._tabulate(folder)
            self.leftovers = folder.leftovers(claims | tables)

    def _run(self, items: Sequence[Item]) -> None:
        content = lru_cache(maxsize=1)(_content)  # The pages of a stack follow each other.

        def steps() -> Steps:
            for item in items:
                yield from self._guarded(item, content)

        with self._unfinished:
            run_overlapped(self.predictor.network, steps())

    def _tabulate(self, folder: Folder) -> None:
        if labels := {item: result for item, result in self.results.items() if result.label is not None}:
            rows = ((item, result.label, f"{result.probability:.6f}") for item, result in labels.items())
            formats.write_table(draft := folder.draft(), ("path", "label", "probability"), rows)
            entry = Entry(TABLE, folder.settings, [self._keys[item] for item in labels])
            folder.commit(entry, {"table": (f"{TABLE}.csv", draft)})
        elif (earlier := folder.entries.get(TABLE)) and set(earlier.inputs) <= set(map(self._keys.get, self.results)):
            folder.commit(Entry(TABLE, "", []), {})  # Every image that it labels now has a map instead.

    def _guarded(self, item: Item, content: Callable[[Path], str]) -> Steps:
        """The steps of one image. The first `InputError` in reading or finishing them ends it."""

        def fail(message: str) -> None:
            self.failures.setdefault(item, message)
            self._unfinished.close()

        def finish(step: Step, outputs: list[Array]) -> None:
            is_finite = all(np.isfinite(output.sum()) for output in outputs)
            for output in outputs if is_finite else ():  # The model's fault, so it ends the job.
                sample = output[::SAMPLING, ::SAMPLING] if output.ndim == 3 else output
                require_probabilities(sample.round(6))  # 1 - p can fall a rounding error below 0.
            try:
                if item not in self.failures:
                    if not is_finite:
                        raise InputError("The model's output for it is not finite. Its weights may have diverged.")
                    step.finish(outputs)
            except InputError as error:
                fail(f"{item}: {error}")

        try:
            with closing(self._steps(item, content)) as steps:
                for step in takewhile(lambda _: item not in self.failures, steps):
                    yield step._replace(finish=partial(finish, step))
        except InputError as error:
            yield then(partial(fail, str(error)))

    def _steps(self, item: Item, content: Callable[[Path], str]) -> Steps:
        folder, entry = self.folder, None
        if folder:
            with naming(str(item)):
                stamp = content(item.path) if item.path else _array_content(item)
            entry = Entry(item.name, folder.settings, [self._keys[item]], f"{stamp} {item.page}", self.extras)
            if earlier := folder.current(entry):
                yield then(partial(self._keep, item, earlier))
                return
        with opened(item, self.reading) as source:
            answer = self._kind(source)(self.predictor, source, self.extras, folder.draft if folder else None)
            if folder:
                folder.check_free(item.name + suffix for suffix in answer.suffixes.values())
            yield then(partial(self._unfinished.enter_context, answer.open_files))
            for step in answer.steps():
                yield step._replace(finish=partial(self._counted, step, source.size[0] * source.size[1]))
        yield then(partial(self._conclude, item, answer, entry))

    def _kind(self, source: Source) -> type[Answer]:
        task = self.predictor.task
        if not task.dense and (needs_map(task.description, source) if self.patches is None else self.patches):
            return PatchMap
        return ANSWERS[task.name]

    def _counted(self, step: Step, pixels: int, outputs: list[Array]) -> None:
        step.finish(outputs)
        if step.pixels:
            self.advance(step.pixels / pixels)

    def _keep(self, item: Item, entry: Entry) -> None:
        self._record(item, entry, {}, kept=True)
        self.advance(1)

    def _conclude(self, item: Item, answer: Answer, entry: Entry | None) -> None:
        self._unfinished.close()
        entry = replace(entry or Entry(item.name, "", []), facts=answer.facts)
        if self.folder:
            drafts = {kind: (item.name + answer.suffixes[kind], draft) for kind, draft in answer.drafts.items()}
            entry = self.folder.commit(entry, drafts)
        self._record(item, entry, answer.arrays)

    def _record(self, item: Item, entry: Entry, arrays: dict[str, Array], kept: bool = False) -> None:
        facts = dict(entry.facts)
        if "probabilities" in facts:
            arrays = {"probabilities": np.array(facts.pop("probabilities"), np.float32)}
        if "patch_size" in facts:
            facts["patch_size"] = tuple(facts["patch_size"])
        files = {kind: self.folder.root / name for kind, (name, _) in entry.files.items()} if self.folder else {}
        names = self.predictor.task.description.class_names
        self.results[item] = Prediction(item.name, item.path, item.page, names, files, kept, _arrays=arrays, **facts)


def _content(path: Path) -> str:
    """Digests of a file and, for a TIFF, of the files beside it from which GDAL takes its place and its nodata."""
    beside = []
    if path.suffix.lower() in (".tif", ".tiff"):
        beside = [*(Path(f"{path}{suffix}") for suffix in SIDECARS), *map(path.with_suffix, WORLD_FILES)]
    return " ".join(map(sha256, [path, *filter(Path.is_file, beside)]))


def _array_content(item: Item) -> str:
    array = np.asanyarray(item.array)
    return f"{digest(np.ma.getdata(array), np.asarray(np.ma.getmask(array))):x} {array.dtype} {item.batch_range}"
