"""A task that reuses a kind of target and of output is one class and one entry in `TASKS`."""

import numpy as np

import keras_condnets as kc


class Grading(kc.tasks.Classification):
    """Ordered classes, where a prediction that is one grade off still counts."""

    name = "grading"
    rankings = ("within_one",)
    metric = "within_one"

    def weighted_scores(self, stats, auc=True):
        near = np.abs(self.decide(stats["probabilities"]) - stats["truth"]) <= 1
        return lambda weights: {"within_one": float(np.average(near, weights=weights))}


def test_a_new_task_trains_predicts_and_is_scored(tmp_path, monkeypatch):
    monkeypatch.setitem(kc.tasks.TASKS, Grading.name, Grading)
    grades = np.arange(60) % 4
    images = np.random.default_rng(0).normal(40 + 50 * grades[:, None, None], 9, (60, 28, 28)).astype("uint8")
    np.savez(tmp_path / "graded.npz", image=images, label=grades)
    changes = {"data.task": "grading", "model.from": "digit_net", "training.epochs": 1, "training.steps_per_epoch": 2}
    run = kc.train(tmp_path / "graded.npz", tmp_path / "run", changes=changes, verbose=False)
    assert (run.card["metric"], kc.models.describe(run.model).task) == ("within_one", "grading")
    predicted = np.array([int(result.label) for result in kc.predict(run, images[..., None])])
    report = kc.evaluate(run, tmp_path / "graded.npz", tmp_path / "report", split="all", resamples=10)
    assert report["pooled"]["scores"] == {"within_one": np.mean(np.abs(predicted - grades) <= 1)}
    assert kc.data.load(tmp_path / "graded.npz").task == "classification"
