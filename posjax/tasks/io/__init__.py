"""Examples in files: `.npz` archives and TFDS datasets."""
