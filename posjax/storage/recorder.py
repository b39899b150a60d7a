"""What a run keeps as it trains. Only process 0 has a recorder at work."""

import contextlib
import time
from collections.abc import Mapping

from posjax.storage.state import Checkpoint, State
from posjax.storage.store import as_stored
from posjax.types import Json


class Recorder(contextlib.ExitStack):
    """Keeps the history and the results in memory, and no checkpoint.

    Process 0 alone calls its methods, but for `compare_hosts`. `close` waits for its writes.

    Attributes:
        results: None until the run has finished.
    """

    workdir: str | None = None
    saved_step: int | None = None

    def __init__(self) -> None:
        super().__init__()
        self.history: list[Json] = []
        self.results: Json | None = None
        self._started = time.monotonic()

    def compare_hosts(self) -> None:
        """All hosts call it together, before the run resumes."""

    def resume(self) -> Checkpoint | None:
        """Where to go on from, if not from the start."""
        return None

    def record(self, step: int, scalars: Mapping[str, float]) -> None:
        self.history.append({"step": step, **scalars})

    def flush(self) -> None:
        """Stores the history so far."""

    def save(self, step: int, state: State) -> None:
        """Stores a checkpoint."""

    def trace(self) -> contextlib.AbstractContextManager[None]:
        """Profiles what runs within it."""
        return contextlib.nullcontext()

    def finish(self, results: Json) -> None:
        self.results = as_stored(results | {"wall_seconds": round(self.seconds, 1)})

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started
