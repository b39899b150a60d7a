"""How a run is carried out. These settings may change when it resumes."""

import dataclasses

from posjax.cluster import hosts
from posjax.errors import InputError, named
from posjax.settings import Settings, setting
from posjax.types import Values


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


def options_and_choices(settings: Values, workdir: object) -> tuple[Options, Values]:
    """Parts a call's keywords into its options and the settings of its runs."""
    options = Options.of(settings)
    if of_process := settings.keys() & vars(hosts.Cluster()):
        raise InputError(
            f"{min(of_process)}: sets up the whole process, which posjax leaves to you. Before JAX "
            "is first used, call jax.config.update or jax.distributed.initialize"
        )
    for name in ("tensorboard", "profile"):
        if getattr(options, name) and workdir is None:
            raise InputError(f"{named(name, True)}: needs a {named('workdir')} to write to")
    return options, {name: value for name, value in settings.items() if name not in vars(options)}
