"""Examples that are read and not sampled: arrays, `.npz` files and TFDS datasets."""
