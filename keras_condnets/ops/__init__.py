"""The kernels behind the layers, written in `keras.ops` so that they run on TensorFlow and on JAX."""
