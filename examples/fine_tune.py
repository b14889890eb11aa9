"""Fine-tune a zoo model in stock Keras: odd against even digits, on one channel."""

import keras
from sklearn.datasets import load_digits

import keras_condnets as kc

digits = load_digits()
images, labels = digits.images[..., None] * (255 / 16), digits.target % 2

model = kc.zoo.load("digits_nsl", class_names=["even", "odd"], channels=1, freeze=True)
model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images[:800], labels[:800], verbose=2)

kc.models.unfreeze(model)
model.compile(keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images[:800], labels[:800], validation_data=(images[1500:], labels[1500:]), epochs=3, verbose=2)
model.save("parity.keras")

print(kc.predict("parity.keras", images[-1]).label, "for a", digits.target[-1])
