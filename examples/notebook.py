"""Train your own Keras model on arrays and score it on a DataFrame, with the 8 x 8 digits that scikit-learn ships."""

import keras
import pandas as pd
from sklearn.datasets import load_digits

import keras_condnets as kc

digits = load_digits()
images, labels = (digits.images * 255 / 16).astype("uint8"), digits.target

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
)

changes = {"model.from": model, "model.neighborhood": 3, "training.epochs": 5, "training.learning_rate": 0.01}
run = kc.train((images[:1500], labels[:1500]), "runs/digits", changes=changes)

report = kc.evaluate(run, pd.DataFrame({"image": list(images[1500:]), "label": labels[1500:]}))
print(f"Accuracy on new images: {report['pooled']['scores']['accuracy']:.1%}")
