"""The `keras-condnets` command. Each command imports the library itself, since TensorFlow takes seconds to load."""
