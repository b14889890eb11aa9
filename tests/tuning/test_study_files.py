import json
from pathlib import Path

import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.tuning.study import Design, Study

TUNING = Path(__file__).parents[2] / "tuning"


@pytest.mark.parametrize("record", sorted(TUNING.glob("*/results/study.json")), ids=lambda path: path.parts[-3])
def test_a_record_is_of_the_study_file_beside_it(record):
    study, found = Study.read(record.parents[1] / "study.toml"), json.loads(record.read_bytes())
    settings = study.recipe.choices(exclude={"test": True, "data": {"source"}})
    recorded = json.loads(record.with_name("identity.json").read_bytes())
    assert recorded == settings | {"format": 1, "kind": "study", "the data": recorded["the data"]}
    assert [run["arm"] for run in found["runs"]] == list(study.study.arms) * study.study.seeds


@pytest.mark.parametrize(
    ("name", "arm", "changes"),
    [
        ("inria", "CGN, all", {"model.input_size": 32}),
        ("tcga_tils", "CGN", {"data.where.study": ["brca", "luad"]}),
        ("cell_tracking", "NSL 9", {"model.input_size": 32}),
    ],
)
@pytest.mark.slow
def test_a_full_size_study_takes_its_first_steps_on_made_up_files(name, arm, changes, publish, tmp_path, monkeypatch):
    monkeypatch.setenv(name.upper(), str(publish(name)))
    short = {"training.epochs": 1, "training.steps_per_epoch": 2, "training.batch_size": 2}
    design = Design(Study.of(TUNING / "full_size" / f"{name}.toml", changes | short))
    plan = design.plan(design.job(arm, "", 0).recipe)
    model = kc.training.build.build_model(plan)
    before = model.get_weights()[0]
    assert np.isfinite(kc.training.loop.fit(model, plan).history[0]["loss"])
    assert not np.array_equal(model.get_weights()[0], before)
