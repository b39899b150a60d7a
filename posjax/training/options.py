"""How a run is carried out. These settings may change when it resumes."""

import dataclasses

from posjax.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    checkpoint_every: int = setting("steps between checkpoints", between=(1, 10**9), default=5000)
    log_every: int = setting(
        "steps per dispatch and per line of metrics.jsonl", between=(1, 10_000), default=250
    )
    max_memory_gb: float = setting(
        "refuse a run estimated to need more memory than this", between=(0, 10**6), default=8.0
    )
    tensorboard: bool = setting("write scalars to WORKDIR/tensorboard", default=False)
    progress: bool = setting("show a progress bar, or lines where there is no terminal", True)
    profile: bool = setting("trace one dispatch to WORKDIR/profile", default=False)
