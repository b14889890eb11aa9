"""Scoring a trained model, and writing the three files of a run."""

import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_condnets
from keras_condnets.evaluation.scoring import scores_by_domain, tally_dataset
from keras_condnets.inference import Predictor
from keras_condnets.runtime import hardware_name
from keras_condnets.storage import sha256, write_json, write_text
from keras_condnets.training.exposure import SEEN, domains_seen_before, images_seen_before
from keras_condnets.training.loop import Fit
from keras_condnets.training.plan import Plan
from keras_condnets.zoo.cards import CARD, FORMAT, MODEL, RECIPE, Card


def write_record(folder: Path, name: str, model: keras.Model, plan: Plan, fit: Fit) -> Card:
    """Write the model, its recipe and its card. This is the first time that the test data reaches the model."""
    model.save(folder / MODEL)
    np.save(folder / SEEN, np.union1d(images_seen_before(plan.recipe), plan.splits.train.digests()))
    took = f"Took {fit.seconds / 60:.1f} minutes on {hardware_name()}."
    write_text(folder / RECIPE, f"# keras-condnets train {RECIPE} --out DIR\n# {took}\n\n{plan.recipe.to_toml()}")

    predictor, splits = Predictor(model), plan.splits
    task, validation = predictor.task, tally_dataset(predictor, splits.validation)
    tests = [dataset for dataset in (splits.test, *plan.tests) if len(dataset)]
    parts = [tally_dataset(predictor, dataset) for dataset in tests]
    tested = {key: np.concatenate([part[key] for part in parts]) for key in validation} if parts else {}
    card: Card = {
        "format": FORMAT,
        "name": name,
        "about": plan.recipe.about,
        "task": task.name,
        "channels": predictor.channels,
        "parameters": model.count_params(),
        "description": asdict(task.description),
        "metric": plan.metric,
        "validation": task.scores(validation),
        "validation_by_domain": scores_by_domain(task, validation, splits.validation.table["domain"]),
        "scores": scores_by_domain(task, tested, [domain for dataset in tests for domain in dataset.table["domain"]]),
        "pooled_test": task.scores(tested) if tested else {},
        "data": {
            "name": splits.train.name,
            "fingerprint": plan.fingerprint,
            "examples": {part: len(getattr(splits, part)) for part in ("train", "validation", "test")},
            "split_rule": splits.rule,
            "seen_domains": sorted({*splits.train.table["domain"], *domains_seen_before(plan.recipe)}),
        },
        "run": {
            "seed": plan.recipe.seed,
            "started_from": Path(str(plan.recipe.model.start)).name,
            "selection_rule": fit.selection_rule,
            "seconds": round(fit.seconds, 1),
            "hardware": hardware_name(),
            "versions": {
                "keras-condnets": keras_condnets.__version__,
                "python": platform.python_version(),
                "tensorflow": tf.__version__,
                **{package: version(package) for package in ("keras", "numpy")},
            },
            "history": fit.history,
        },
        "sha256": {file: sha256(folder / file) for file in (MODEL, RECIPE)},
    }
    write_json(folder / CARD, card)
    return card
