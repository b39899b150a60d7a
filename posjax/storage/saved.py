"""The folder of a saved predictor, as `Predictor.save` and the compiler write it."""

import contextlib
import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from posjax.config.schema import settings_of
from posjax.errors import InputError, RunError, describe
from posjax.paths import PathLike, writing
from posjax.storage.folder import CONFIG, WEIGHTS, RunFolder
from posjax.storage.store import as_stored
from posjax.trees import by_path, checksum
from posjax.types import Json, Params, Values

KIND = "saved"
_INCOMING = "posjax_incoming"


class Origin(NamedTuple):
    """Where a predictor's weights came from."""

    config: Json
    history: list[Json]
    seed: int | None = None
    results: Json | None = None
    workdir: str | None = None

    @property
    def settings(self) -> Values:
        return settings_of(self.config)

    @property
    def task_name(self) -> str:
        name = self.settings.get("task") or self.settings.get("dataset") or "arrays"
        return name.removeprefix("__main__:")

    @property
    def model_name(self) -> str:
        model = self.settings.get("model", "exact").rpartition(":")[2]
        if not (attention := self.settings.get("attention")):
            return model
        return f"{model} with {attention.split(':', 1)[-1]} attention"

    @property
    def title(self) -> str:
        length = f", n = {self.settings['n']}" if "n" in self.settings else ""
        return f"{self.task_name}, {self.model_name}{length}"


def write_saved(
    workdir: PathLike,
    origin: Origin,
    params: Params,
    architecture: Json | None,
    files: Mapping[str, bytes],
    overwrite: bool,
) -> None:
    """Saves a predictor so that an interruption always leaves one complete copy.

    All files are first written to a subfolder. Only when they are complete are they copied over the
    files of any predictor that `workdir` already holds.
    """
    folder = RunFolder(workdir)
    config = {"kind": KIND, "of": origin.config, "seed": origin.seed, "checksum": checksum(params)}
    if architecture is not None:
        config["architecture"] = architecture
    there = current(folder).read_config() if folder.has(CONFIG) else config
    if there.get("kind") != KIND:
        raise folder.refusal("holds a run, which a saved predictor never replaces; pick another")
    if as_stored(there) != as_stored(config) and not overwrite:
        raise folder.refusal("holds another predictor; pick another, or pass overwrite=True")
    if not overwrite and origin.results is None and folder.has_foreign_results():
        raise folder.refusal("holds a results.json of your own; move it, or pass overwrite=True")
    names = [] if overwrite else [*files, _INCOMING]
    with folder.claim(folder.read_config() if folder.has(CONFIG) else config, names):
        incoming = _incoming(folder)
        _move_in(incoming, folder)  # Finish any earlier save that was interrupted.
        try:
            for name, content in files.items():
                incoming.write(name, content)
            write_arrays(incoming, by_path(params))
            incoming.write_history(origin.history)
            incoming.write_results(origin.results)
            # Writing the config commits the save. From now on, `current` returns the subfolder.
            incoming.write_config(config)
        finally:
            # If this fails, the predictor still loads from the subfolder, and the next save tidies
            # up.
            with contextlib.suppress(RunError):
                _move_in(incoming, folder)


def current(folder: RunFolder) -> RunFolder:
    """Returns the folder to load from: `folder`, or the subfolder of an interrupted save."""
    return incoming if (incoming := _incoming(folder)).has(CONFIG) else folder


def _incoming(folder: RunFolder) -> RunFolder:
    return RunFolder(folder.path / _INCOMING)


def _move_in(incoming: RunFolder, folder: RunFolder) -> None:
    """Copies the subfolder's files into `folder` if they are complete, and then deletes it."""
    with writing(folder.path):
        if incoming.has(CONFIG):
            folder.write_results(None)
            incoming.path.copy_to(folder.path)
            incoming.remove(CONFIG)
        incoming.path.rmtree()


def write_arrays(folder: RunFolder, arrays: Mapping[str, np.ndarray]) -> None:
    archive = io.BytesIO()
    np.savez_compressed(archive, allow_pickle=False, **arrays)
    folder.write(WEIGHTS, archive.getvalue())


def read_arrays(folder: RunFolder) -> dict[str, np.ndarray]:
    if not folder.has(WEIGHTS):
        raise damaged_weights(folder, "there is no such file")
    content = folder.read(WEIGHTS)
    try:
        # Reading also verifies the CRC that a zip file has for each member.
        with np.load(io.BytesIO(content)) as archive:
            return dict(archive)
    except Exception as error:  # A corrupt archive can raise many types of error.
        raise damaged_weights(folder, describe(error)) from error


def damaged_weights(folder: RunFolder, cause: str) -> InputError:
    return folder.refusal(
        f"its {WEIGHTS} is missing or damaged ({cause}); save or compile it again"
    )
