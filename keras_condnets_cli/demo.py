"""`keras-condnets demo`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from keras_condnets_cli import flags
from keras_condnets_cli.terminal import library, percent, print_table, say

MODELS = ("digits_plain", "digits_nsl")


def demo(
    out: Annotated[Path | None, typer.Option("--out", metavar="DIR", help="[default: demo, demo-2, ...]")] = None,
    overwrite: flags.Overwrite = False,
) -> None:
    """Compare two models as appearance changes, adapt, fine-tune and export one, and segment a retina. Offline."""
    with library():
        import keras_condnets as kc
        from keras_condnets.storage import refuse_to_overwrite
        from keras_condnets_cli import demo_steps
        from keras_condnets_cli.demo_steps import HARDEST, UNLABELLED

        out = out or _unused_folder()
        picture, tuned, samples = out / "appearance.png", out / "fine_tuned.keras", out / "samples"
        vessels, adapted, readings = out / "vessels.jpg", out / "adapted", out / "adapt.png"
        refuse_to_overwrite(picture, vessels, adapted, readings, tuned, samples, overwrite=overwrite)
        out.mkdir(parents=True, exist_ok=True)

        say("1. Two networks of the same size, trained on MNIST alone. One has a neighborhood similarity layer.")
        say("   Accuracy (%) on scikit-learn's handwritten digits, which neither has seen:")
        (train_images, train_labels), (images, labels) = demo_steps.handwriting()
        appearances = demo_steps.appearances(images)
        models = {name: kc.zoo.load(name) for name in MODELS}
        predictions = {
            name: {kind: demo_steps.classify(models[name], x) for kind, x in appearances.items()} for name in MODELS
        }
        rows = [
            (kind, *(percent((predictions[name][kind] == labels).mean()) for name in MODELS)) for kind in appearances
        ]
        print_table(["appearance", *MODELS], rows)
        demo_steps.draw(appearances, labels, predictions, picture)
        demo_steps.save_samples(appearances, samples)
        say(f"   Picture: {picture}\n")

        say(f"2. Adapting digits_nsl to {UNLABELLED} other digits {HARDEST}, without their labels:")
        run = demo_steps.adapt(train_images, adapted, overwrite)
        hardest = appearances[HARDEST]
        read = {"before": predictions["digits_nsl"][HARDEST], "after": demo_steps.classify(run.model, hardest)}
        before, after = (percent((found == labels).mean()) for found in read.values())
        demo_steps.draw_readings(hardest, labels, read, readings)
        say(f"   {run.card['adaptation']['verdict']}")
        say(f"   Accuracy on those above goes from {before} to {after}. Picture: {readings}\n")

        say(f"3. Fine-tuning digits_nsl in stock Keras on {len(train_labels)} other such digits, all white on black:")
        model = models["digits_nsl"]
        demo_steps.fine_tune(model, train_images, train_labels, tuned)
        rows = [
            (kind, before, percent((demo_steps.classify(model, appearances[kind]) == labels).mean()))
            for kind, _, before in rows
        ]
        print_table(["appearance", "before", "after"], rows)

        say(f"4. Exported for TF Serving to {kc.serving.export(model, out / 'serving' / 'digits')}\n")

        say("5. vessels_nsl, trained on DRIVE alone, on a fundus photograph from another camera:")
        found = demo_steps.segment_retina(vessels)
        say(f"   Vessels cover {found['this retina'].mask.mean():.1%} of it. Picture: {vessels}")
        for name, result in found.items():
            verdict = "unfamiliar" if result.unfamiliar else "familiar"
            say(f"   The novelty of {name} is {result.novelty:.1f}: {verdict}.")
        say()
    tuned_text, samples_text, results = (shlex.quote(str(path)) for path in (tuned, samples, out / "results"))
    say("Next:")
    say(f"  keras-condnets predict {tuned_text} {samples_text} --out {results}")
    say("  keras-condnets list")
    say("  keras-condnets adapt MODEL YOUR_IMAGES --out runs/adapted")
    say("  keras-condnets train YOUR_IMAGES --out runs/first")


def _unused_folder() -> Path:
    number = 1
    while (folder := Path("demo" if number == 1 else f"demo-{number}")).exists():
        number += 1
    return folder
