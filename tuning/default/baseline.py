"""The default's baseline: python tuning/default/baseline.py RECIPE OUT LEARNING_RATE

Stock Keras `fit` fine-tunes an ImageNet ResNet-50 for as long as the default trains, on the same splits, crops and
augmented batches. For masks it is a U-Net's encoder. Like the default, it gets its threshold from the validation data.
"""

import sys
import time
from contextlib import closing
from pathlib import Path

import keras

import keras_condnets as kc
from keras_condnets.evaluation.scoring import dataset_stats
from keras_condnets.tasks import IGNORE, task_of
from keras_condnets.training.batches import batches
from keras_condnets.training.build import build_model
from keras_condnets.training.loop import Fit
from keras_condnets.training.plan import Plan, make_plan
from keras_condnets.training.record import write_record
from keras_condnets.tuning.budget import Cost


def baseline_plan(default: Plan) -> Plan:
    """Its steps take as long as the default's, by the estimate with which `tune` shares out its time."""
    start = "unet_resnet50_imagenet" if kc.tasks.TASKS[default.description.task].dense else "resnet50_imagenet"
    tables = default.recipe.model_dump(by_alias=True, exclude_none=True)
    tables["model"] |= {"from": start, "options": {}}
    tables["training"] |= {"epochs": 1, "reuse": 1, "probe": 0, "precision": "float32"}
    plan = make_plan(kc.training.Recipe.parse(tables))
    own, other = (Cost.of(one, build_model(one)).step for one in (plan, default))
    return make_plan(plan.recipe.updated({"training.steps_per_epoch": round(default.steps * other / own)}))


def main(recipe: str, out: Path, peak: float) -> None:
    plan = baseline_plan(make_plan(kc.training.Recipe.of(recipe)))
    model, began = build_model(plan), time.monotonic()
    rate = keras.optimizers.schedules.CosineDecay(0.0, plan.steps, warmup_target=peak, warmup_steps=plan.steps // 20)
    model.compile(keras.optimizers.AdamW(rate), keras.losses.SparseCategoricalCrossentropy(ignore_class=IGNORE))
    with closing(batches(plan, model)) as stream:
        model.fit(((x["images"], x["targets"]) for x in stream), steps_per_epoch=plan.steps, shuffle=False, verbose=2)
    stats = dataset_stats(kc.inference.Predictor(model), plan.splits.validation)
    kc.models.redescribe(model, threshold=task_of(model).best_threshold(stats))
    out.mkdir(parents=True)
    rule = f"Kept the last step of stock fit, whose learning rate peaked at {peak:g}."
    write_record(out, out.name, model, plan, Fit([], rule, time.monotonic() - began))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
