"""Scoring a trained model, and writing the files of its run."""

import platform
from collections import Counter
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_condnets
from keras_condnets.data.leakage import HAS_VALIDATION, earlier_uses, tagged
from keras_condnets.evaluation.scoring import dataset_stats, scores_by_domain
from keras_condnets.inference import Predictor, fit_novelty
from keras_condnets.layers.described import SEEN
from keras_condnets.models.description import add_seen_images, seen_images
from keras_condnets.runtime import hardware_name
from keras_condnets.storage import sha256, write_array, write_json, write_text
from keras_condnets.training.exposure import can_be_scored, domains_seen_before
from keras_condnets.training.loop import Fit
from keras_condnets.training.plan import Plan
from keras_condnets.zoo.cards import CARD, FORMAT, MODEL, RECIPE, Card


def versions() -> dict[str, str]:
    return {
        "keras-condnets": keras_condnets.__version__,
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        **{package: version(package) for package in ("keras", "numpy")},
    }


def record_images(model: keras.Model, plan: Plan) -> None:
    """Add the digests of the plan's images to those that `model` carries."""
    add_seen_images(model, tagged(plan.splits.train.digests(), "trained"))
    add_seen_images(model, np.append(tagged(plan.splits.validation.digests(), "validated"), HAS_VALIDATION))
    if plan.unlabelled:
        add_seen_images(model, tagged(plan.unlabelled.digests(), "adapted"))


def write_record(folder: Path, name: str, model: keras.Model, plan: Plan, fit: Fit) -> Card:
    """Write the model, its recipe and its card. This is the first time that the test data reaches the model."""
    inherited = seen_images(model)
    record_images(model, plan)
    fit_novelty(model, plan.splits.train, seed=plan.recipe.seed)
    model.save(folder / MODEL)
    write_array(folder / SEEN, seen := seen_images(model))
    took = f"Took {fit.seconds / 60:.1f} minutes on {hardware_name()}."
    write_text(folder / RECIPE, f"# keras-condnets train {RECIPE} --out DIR\n# {took}\n\n{plan.recipe.to_toml()}")

    predictor, splits = Predictor(model), plan.splits
    task, validation = predictor.task, dataset_stats(predictor, splits.validation)
    tests, left_out, seen_domains = [], Counter[str](), {*splits.train.table["domain"]}
    seen_domains |= {*domains_seen_before(plan.recipe), *(plan.unlabelled.table["domain"] if plan.unlabelled else ())}
    for dataset in (splits.test, *plan.tests):
        domains, scored = dataset.table["domain"], can_be_scored(dataset, inherited)
        tests += [dataset.select(scored)] if scored.any() else []
        left_out.update(domains[~scored])
        seen_domains.update(domains[earlier_uses(dataset, seen) != ""])
    parts = [dataset_stats(predictor, dataset) for dataset in tests]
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
            "split": {
                "hold_out": list(plan.recipe.data.hold_out),
                "validation_share": plan.recipe.data.validation,
                "seed": plan.recipe.data.split_seed,
                "validation_trained_on": bool(splits.validation.is_among(inherited).any()),
                "test_left_out": dict(left_out),
            },
            "digests_sha256": sha256(folder / SEEN),
            "seen_domains": sorted(seen_domains),
        },
        "run": {
            "seed": plan.recipe.seed,
            "started_from": Path(str(plan.recipe.model.start)).name,
            "selection_rule": fit.selection_rule,
            "selection": {"rule": plan.recipe.training.select, "metric": plan.metric},
            "seconds": round(fit.seconds, 1),
            "hardware": hardware_name(),
            "versions": versions(),
            "history": fit.history,
        },
        "sha256": {file: sha256(folder / file) for file in (MODEL, RECIPE)},
    }
    write_json(folder / CARD, card)
    return card
