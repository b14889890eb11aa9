import numpy as np
import pytest

import keras_condnets as kc
from keras_condnets.training.batches import batches
from keras_condnets.training.build import build_model
from keras_condnets.training.distribute import join_cluster
from keras_condnets.training.plan import make_plan
from keras_condnets.training.step import Step


def moves(recipe, numbers):
    """For each of these steps, how it moves each variable."""
    plan = make_plan(recipe.updated({"training.epochs": 1, "training.steps_per_epoch": 10}))
    model = build_model(plan)
    step, batch = Step(model, plan, join_cluster()), next(batches(plan, model))
    for number in numbers:
        before = model.get_weights()
        step(batch, number)
        yield {v.path: v.numpy() - old for v, old in zip(model.weights, before, strict=True)}


@pytest.mark.huggingface
@pytest.mark.parametrize(("start", "share"), [("resnet18_imagenet", 0.1), ("resnet18", 1)])
def test_only_layers_with_imagenet_weights_learn_slowly(recipe, start, share):
    recipe = recipe.updated({"model.from": start, "model.options": {"stages": 1}, "training.optimizer": "sgd"})
    (slow,), (full,) = moves(recipe, [3]), moves(recipe.updated({"training.pretrained_rate": 1}), [3])
    for path, expected in {"conv1/kernel": share, "layer1_1_bn2/gamma": share, "head/kernel": 1}.items():
        assert np.linalg.norm(slow[path]) / np.linalg.norm(full[path]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("conditional", [False, True])
def test_frozen_statistics_stand_still_while_their_layer_learns(recipe, conditional):
    changes = {"model.from": "resnet_small", "model.options": {"stages": 1}, "training.freeze_statistics": 0.3}
    early, late = moves(recipe.updated(changes | {"data.metadata": "site", "model.conditional": conditional}), [6, 7])
    assert early["bn1/moving_mean"].all()
    assert not any(move.any() for path, move in late.items() if "moving" in path)
    assert late["bn1/gamma"].any()
    assert late["conv1/kernel"].any()


def test_weights_of_another_architecture_are_refused(recipe):
    changes = {"model.from": "resnet18", "model.options": {"stages": 1, "weights": "timm/resnet50.a1_in1k"}}
    with pytest.raises(kc.InputError, match=r"a name such as 'timm/resnet18\.a1_in1k'"):
        build_model(make_plan(recipe.updated(changes)))
