"""Fine-tune a pretrained model, export it for TF Serving, and send it the request that a server would get.

Writes models/odd_or_even/1 under the current folder, then /2 on the next run.
"""

import tensorflow as tf
from sklearn.datasets import load_digits

import keras_condnets as kc

digits = load_digits()
images, labels = digits.images[..., None] * (255 / 16), digits.target % 2

model = kc.zoo.load("digits_nsl", class_names=["even", "odd"], channels=1, freeze=True)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(images[5:], labels[5:], epochs=10, verbose=2)

version = kc.serving.export(model, "models/odd_or_even")

# The signature that a server runs for {"b64": ...}: image files in, class names out.
files = [tf.io.encode_png(image.astype("uint8")) for image in images[:5]]
served = tf.saved_model.load(version)
reply = served.signatures["serve_bytes"](tf.stack(files))
for digit, label, probability in zip(digits.target, reply["label"].numpy(), reply["probability"], strict=False):
    print(f"{digit}: {label.decode()} ({probability:.2f})")

print(kc.serving.instructions(version))
