"""Choose the neighborhood size with a stock keras-tuner tuner, on the 8 x 8 digits that scikit-learn ships."""

from pathlib import Path

import keras_tuner
import numpy as np
from sklearn.datasets import load_digits

import keras_condnets as kc

digits = load_digits()
np.savez("digits.npz", image=(digits.images * 255 / 16).astype("uint8"), label=digits.target)

hypermodel = kc.tuning.HyperModel(
    {
        "data": {"source": "digits.npz"},
        "model": {"from": "cifar_net", "input_size": 16, "parallel": False, "options": {"widths": [16, 32]}},
        "training": {"epochs": 3},
        "augment": {},
        # These digits all look alike, so each trial is scored on recoloured, retextured and degraded copies of them.
        "search": {"neighborhood": [3, 5], "select": "restyled"},
    }
)
tuner = keras_tuner.RandomSearch(hypermodel, hypermodel.objective, seed=1, project_name="digits_search", overwrite=True)
tuner.search(verbose=0)

print(hypermodel.selection)
for trial in tuner.oracle.get_best_trials(3):
    print(f"  neighborhood {trial.hyperparameters['neighborhood'] or 'none':>4}: {trial.score:.1%}")
Path("best.toml").write_text(hypermodel.recipe(tuner.get_best_hyperparameters()[0]).to_toml(), encoding="utf-8")
print("Next: keras-condnets train best.toml --out runs/digits")
