"""Keras image models that keep working on cameras, scanners and cities they never saw.

Importing the package registers its layers. The parts that need TensorFlow or other large libraries are imported on
first use, so that layers and models also run on Keras's JAX backend alone. `__init__.pyi` lists the names.
"""

import lazy_loader

from keras_condnets import layers, models, tasks, training, zoo  # noqa: F401

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
