"""Tasks to and from TFDS, with no TensorFlow and no network."""
