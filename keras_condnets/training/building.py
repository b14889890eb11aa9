"""The model with which a run begins."""

import inspect

import keras

from keras_condnets import models
from keras_condnets.errors import InputError, unknown
from keras_condnets.training.plan import Plan, starting_model

METHOD_KEYS = {"neighborhood", "parallel", "normalization", "groups", "modulate", "direct"}


def build_model(plan: Plan) -> keras.Model:
    """The plan's architecture with seeded weights, or its trained model fitted to the plan's classes and channels."""
    wanted, description = plan.recipe.model, plan.description
    keras.utils.set_random_seed(plan.recipe.seed)
    method = wanted.model_dump(include=METHOD_KEYS, exclude_none=True)
    method |= {
        key: None for key, value in method.items() if (key, value) in {("neighborhood", 0), ("normalization", "none")}
    }
    if start := starting_model(plan.recipe):
        model = models.adapt(start, class_names=description.class_names, channels=wanted.channels)
    else:
        factory = models.ARCHITECTURES[str(wanted.start)]
        accepted = inspect.signature(factory).parameters
        for key in wanted.options.keys() - accepted:
            raise unknown(f"option of {wanted.start}", key, accepted)
        shape = {
            "num_classes": len(description.class_names),
            "channels": wanted.channels,
            "input_size": plan.input_size,
        }
        model = factory(**shape | method | wanted.options)
    built = models.describe(model)
    if built.task != description.task:
        raise InputError(f"{wanted.start} is for {built.task}, and the data is for {description.task}.")
    models.redescribe(model, **vars(description) | {"grid": built.grid, "halo": built.halo})
    (models.freeze if wanted.freeze else models.unfreeze)(model)
    return model
