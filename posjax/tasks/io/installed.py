"""Checks for the packages that TFDS datasets need, before any of them is imported."""

import importlib.util

from posjax.errors import InputError

# posjax installs TFDS only below Python 3.15, and TFDS installs array_record only on Linux.
_PACKAGES = ("tensorflow_datasets", "array_record")


def check_tfds_installed() -> None:
    """Raises InputError if a package that is needed to read or write TFDS datasets is missing."""
    missing = [name for name in _PACKAGES if importlib.util.find_spec(name) is None]
    if missing:
        raise InputError(
            f"TFDS datasets need {' and '.join(missing)}, which posjax installs only on Linux "
            f"with Python 3.11 to 3.14. Try `pip install {' '.join(missing)}`; if that finds no "
            "build for this system, use an .npz file as the dataset"
        )
