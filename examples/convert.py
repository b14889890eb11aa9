"""Add both methods to a model that you have trained already, then train on with metadata."""

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import keras_condnets as kc

digits = load_digits()
scanners = np.random.default_rng(0).choice(["dark field", "bright field"], len(digits.target))
images = digits.images[..., None] * (255 / 16)
images[scanners == "bright field"] = 255 - images[scanners == "bright field"]

mine = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(16, 3, padding="same"),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(name="features"),
        layers.Flatten(),
        layers.Dense(10, activation="softmax"),
    ]
)
mine.compile("adam", "sparse_categorical_crossentropy")
mine.fit(images, digits.target, epochs=2, verbose=2)

model = kc.models.insert_similarity(mine, after="features", size=5)
model = kc.models.conditionalize(model, metadata={"scanner": scanners})
print("Largest change from converting:", np.abs(model(images) - mine(images)).max())

trainer = kc.training.with_metadata(model, alpha=0.8)
trainer.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
trainer.fit(images, (digits.target, {"scanner": scanners}), validation_split=0.2, epochs=3, verbose=2)

model.save("converted.keras")
print(kc.models.predict_metadata(model, images[-3:]), "for", scanners[-3:])
