"""Writes a run's folder during training, and repairs the folder when the run resumes."""

import concurrent.futures
import contextlib
import contextvars
import json
import logging
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import orbax.checkpoint  # noqa: F401  # Import it now, not in the first thread that saves.

from posjax.config.schema import differences, settings_of
from posjax.distributed.agreement import from_all
from posjax.errors import InputError, RunError
from posjax.paths import as_path, writing
from posjax.storage import migrations
from posjax.storage.checkpoints import QUARANTINE, Checkpoints
from posjax.storage.fingerprints import what_changed
from posjax.storage.folder import CONFIG, RunFolder
from posjax.storage.state import Checkpoint, State, TrainState
from posjax.storage.store import Damaged
from posjax.types import Json

# The least time between routine rewrites of `metrics.jsonl`. A bucket allows only one write per
# second to an object.
_HISTORY_FLUSH_SECONDS = 2
_TENSORBOARD = "tensorboard"
_logger = logging.getLogger(__name__)


class Identity(NamedTuple):
    """What identifies a run, so that a folder's contents can be checked against it.

    Attributes:
        config: the run's config, in the form in which it is stored.
        fingerprint: sample outputs of the user's code. The config records only that code's name,
            so an edit is detected by these outputs.
        files: the contents of any extra files that the model needs in the folder, by name.
        shapes: the shapes of the training state that a checkpoint should hold.
        validate: returns a state's median validation score over the seeds.
    """

    config: Json
    fingerprint: Json
    files: Mapping[str, bytes]
    shapes: TrainState
    validate: Callable[[State], float]


class Recorder(contextlib.ExitStack):
    """Keeps `metrics.jsonl`, the checkpoints and the TensorBoard log consistent.

    The *history* is the list of logged rows that `metrics.jsonl` stores. Each checkpoint includes
    the config and the history, so every other file can be rebuilt from it. No row of the history is
    lost or duplicated, however the run was interrupted.

    Writes happen in order in a background thread, while training continues. After a write fails, no
    more are attempted, and a later call to the recorder raises that write's error. `close` waits
    for all writes. Every host calls `compare_hosts`, but only process 0 calls the other methods.
    """

    def __init__(self, folder: RunFolder, run: Identity, history: list[Json]) -> None:
        """Sets up the recorder. Nothing is written until `resume` is called.

        `history` is the trainer's own list of logged rows, and is not copied. `resume` fills it
        with the stored rows, and the rows that the trainer appends later are written to the folder.
        """
        super().__init__()
        self.saved_step: int | None = None
        self._folder, self._run, self._history = folder, run, history
        self._checkpoints = Checkpoints(folder)
        self._newest_by_host: list[tuple[str, int]] = []
        self._events: Any = None  # The writer of TensorBoard's event file.
        # The local folder to which TensorBoard and the profiler write. If the run's folder is in a
        # bucket, this becomes a temporary folder whose files are uploaded.
        self._on_disk = folder.path
        self._flushed_at, self._flushed_lines = time.monotonic(), 0
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._last_write = self._last_save = concurrent.futures.Future[None]()
        self._last_write.set_result(None)

    def compare_hosts(self) -> None:
        """Gathers the step of each host's newest checkpoint. Every host must call this.

        If the run's folder is on a local disk, each host may have a different copy of it, or none.
        """
        if jax.process_count() > 1 and self._folder.is_local:
            newest = -1
            # Ignore a failed read, because the other hosts do not need access to the folder.
            with contextlib.suppress(RunError):
                newest = max(self._checkpoints.steps(), default=-1)
            self._newest_by_host = from_all((socket.gethostname(), newest))

    def resume(self, tensorboard: bool) -> tuple[Checkpoint | None, Json | None]:
        """Locks the folder. Returns the checkpoint to resume from, and any final results."""
        self._check_no_host_is_ahead()
        checkpoint, results = (None, None) if self._claim() else self._recover()
        for name, content in self._run.files.items():
            self._folder.write(name, content)
        if not self._folder.is_local:
            self._on_disk = as_path(self.enter_context(tempfile.TemporaryDirectory()))
        if tensorboard and results is None:
            self._open_tensorboard()
        self.enter_context(self._writer)
        self.callback(lambda: self._last_write.result())
        self.callback(self._flush)
        self._later(self._folder.write_history, list(self._history))
        self._flushed_lines = len(self._history)
        return checkpoint, results

    def history_grew(self) -> None:
        if self._last_write.done():
            self._last_write.result()
            if time.monotonic() - self._flushed_at > _HISTORY_FLUSH_SECONDS:
                self._flush()

    def save(self, step: int, state: State, wall_seconds: float, finished: bool) -> None:
        if step != self.saved_step:
            # Wait for the previous checkpoint to be written. Otherwise, with a slow disk, more and
            # more states would be queued in memory.
            self._last_save.result()
            self._flush()
            notes: Json = {"config": self._run.config, "fingerprint": self._run.fingerprint}
            notes |= {"wall_seconds": wall_seconds, "history": list(self._history)}
            notes["finished"] = finished
            self._later(self._checkpoints.save, Checkpoint(step, state, notes))
            self.saved_step, self._last_save = step, self._last_write

    def finish(self, results: Json) -> None:
        self._later(self._folder.write_results, results)

    @contextlib.contextmanager
    def trace(self) -> Iterator[None]:
        with jax.profiler.trace(self._on_disk / "profile"):
            yield
        self._later(self._upload, "profile")

    def _flush(self) -> None:
        if new := self._history[self._flushed_lines :]:
            self._later(self._folder.write_history, list(self._history))
            if self._events:
                self._later(self._write_events, new)
            self._flushed_at, self._flushed_lines = time.monotonic(), len(self._history)

    def _later(self, write: Callable[..., None], *arguments: object) -> None:
        def after(earlier: concurrent.futures.Future[None]) -> None:
            earlier.result()
            write(*arguments)

        context = contextvars.copy_context()
        self._last_write = self._writer.submit(context.run, after, self._last_write)

    def _upload(self, name: str) -> None:
        if not self._folder.is_local:
            with writing(self._folder.path / name):
                (self._on_disk / name).copy_to(self._folder.path / name)

    def _open_tensorboard(self) -> None:
        # Use `EventsWriter` rather than tensorboardX's `SummaryWriter`, whose background thread can
        # die silently and then leave the caller blocked.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        step = self.saved_step or 0
        with writing(self._folder.path / _TENSORBOARD):
            (self._on_disk / _TENSORBOARD).mkdir()
            self._events = EventsWriter(f"{self._on_disk}/{_TENSORBOARD}/events", f".{step}")
            self.callback(self._events.close)
            # A START event makes TensorBoard discard what an interrupted attempt logged after the
            # checkpoint.
            start = SessionLog(status=SessionLog.START)
            self._events.write_event(Event(step=step + 1, session_log=start))

    def _write_events(self, rows: list[Json]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._folder.path / _TENSORBOARD):
            for row in rows:
                values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "step"]
                event = Event(wall_time=time.time(), step=row["step"], summary={"value": values})
                self._events.write_event(event)
            self._events.flush()
        self._upload(_TENSORBOARD)

    def _claim(self) -> bool:
        """Locks the folder for this run, and returns whether the run is new.

        If `config.json` is lost or damaged, it is written again, provided that a checkpoint shows
        that the folder belongs to this run.
        """
        run = self._run
        try:
            return self.enter_context(self._folder.claim(run.config))
        except Damaged:
            newest, _ = self._checkpoints.newest(run.shapes, run.config, self._check_fingerprint)
            if not (newest and "config" in newest.notes):
                raise
        _logger.warning("%s was missing or damaged, so it is written again", CONFIG)
        self._folder.write_config(run.config)
        return self.enter_context(self._folder.claim(run.config))

    def _recover(self) -> tuple[Checkpoint | None, Json | None]:
        folder, run = self._folder, self._run
        checkpoint, damaged = self._checkpoints.newest(
            run.shapes, run.config, self._check_fingerprint
        )
        if checkpoint is not None:
            self.saved_step, self._history[:] = checkpoint.step, folder.history_until(checkpoint)
            has_custom_task = run.fingerprint["data"] is not None
            if has_custom_task and not migrations.scores_as_logged(
                checkpoint, self._history, run.validate
            ):
                raise self._changed("its task now gives other targets than it was trained on")
        for step in damaged:
            self._checkpoints.quarantine(step)

        results = folder.sound_results(run.config)
        if checkpoint is not None and checkpoint.notes["finished"]:
            return checkpoint, results
        if results or damaged:
            _logger.warning(
                "the weights of step %d are lost, so the run is trained again from step %d",
                results["steps"] if results else max(damaged),
                self.saved_step or 0,
            )
            if results:  # Keep a copy of the results, which are the only record of the lost model.
                folder.write(f"{QUARANTINE}/results.json", json.dumps(results, indent=2).encode())
            folder.write_results(None)
        return checkpoint, None

    def _check_no_host_is_ahead(self) -> None:
        """Refuses to resume if another host has a newer checkpoint than process 0.

        That can happen because a TPU slice or a scheduler may renumber the hosts on a restart.
        """
        for host, step in self._newest_by_host:
            first, its_step = self._newest_by_host[0]
            if step > its_step:
                raise self._folder.refusal(
                    f"holds step {step} on {host} but not on {first}, which is process 0 this "
                    "time; copy the folder there, or to a bucket or a disk that all hosts share"
                )

    def _check_fingerprint(self, notes: Json) -> None:
        config = self._run.config
        if differences(settings_of(notes.get("config", config)), settings_of(config)):
            raise self._folder.refusal("holds the checkpoints of another run; pick another")
        here = self._run.fingerprint
        if change := what_changed(notes.get("fingerprint", here), here):
            raise self._changed(change)

    def _changed(self, change: str) -> InputError:
        return self._folder.refusal(f"holds this run, but {change}; undo that, or pick another")
