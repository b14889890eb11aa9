"""What the user sees of a run while it trains: a progress bar, curves and TensorBoard logs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tensorflow as tf
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from keras_condnets.files import staged
from keras_condnets.training.checkpoint import Epoch


class Monitor:
    """Silent unless `verbose`. Writes `logs/` into `folder`, if there is one."""

    def __init__(self, folder: Path | None = None, verbose: bool = False) -> None:
        self.console = Console(stderr=True, quiet=not verbose, markup=False, highlight=False, soft_wrap=True)
        self._logs = folder and tf.summary.create_file_writer(str(folder / "logs"))
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(*columns, console=self.console, transient=True, disable=not verbose, refresh_per_second=2)

    @contextmanager
    def training(self, steps: int, done: int) -> Iterator[None]:
        if done:
            self.console.print(f"Resuming after step {done} of {steps}.")
        self._task = self._bar.add_task("training", total=steps, completed=done)
        try:
            with self._bar:
                yield
        finally:
            if self._logs:
                self._logs.close()

    def step(self, loss: float) -> None:
        self._bar.update(self._task, advance=1, description=f"loss {loss:.3f}")

    def epoch(self, history: list[Epoch], epochs: int, metric: str) -> None:
        figures = {name: value for name, value in history[-1].items() if name != "epoch" and value is not None}
        score = f"{figures['validation']:.2%}" if "validation" in figures else "undefined"
        self.console.print(f"epoch {len(history)}/{epochs}  loss {figures['loss']:.4f}  validation {metric} {score}")
        if self._logs:
            with self._logs.as_default(step=len(history)):
                for name, value in figures.items():
                    tf.summary.scalar(f"validation/{metric}" if name == "validation" else f"training/{name}", value)
            self._logs.flush()


def draw_curves(history: list[Epoch], metric: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    curves = {name: [epoch[name] for epoch in history] for name in history[0]}
    epochs = curves.pop("epoch")
    scores.plot(epochs, curves.pop("validation"), marker=".")
    for name in curves.keys() - {"loss"}:
        losses.plot(epochs, curves[name], marker=".", label=name)
    losses.legend(frameon=False)
    for axes, title in ((losses, "Training loss"), (scores, f"Validation {metric}")):
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    with staged(path) as draft:
        figure.savefig(draft, dpi=110)
