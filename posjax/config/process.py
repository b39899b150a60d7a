"""The settings for how and where a run executes, such as its logging and its devices.

Unlike the other settings, these may be changed when a run is resumed.
"""

import dataclasses

from posjax.config.fields import Settings, setting
from posjax.errors import InputError, named, show
from posjax.types import Values


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Settings):
    checkpoint_every: int = setting("steps between checkpoints", between=(1, 10**9), default=5000)
    log_every: int = setting(
        "steps per line of metrics.jsonl, and per call of the compiled loop",
        between=(1, 10_000),
        default=250,
    )
    max_memory_gb: float = setting(
        "refuse a run estimated to need more memory than this", between=(0, 10**6), default=8.0
    )
    tensorboard: bool = setting("write scalars to WORKDIR/tensorboard", default=False)
    progress: bool = setting("show a progress bar, or lines where there is no terminal", True)
    profile: bool = setting(
        "profile one call of the compiled loop into WORKDIR/profile", default=False
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster(Settings):
    """The settings that choose the devices and hosts on which a run trains."""

    distributed: bool = setting("start jax.distributed, to train on many hosts", default=False)
    coordinator: str | None = setting("HOST:PORT of process 0, if not detected", default=None)
    num_processes: int | None = setting(
        "the number of processes, with --coordinator", between=(1, 10**5), default=None
    )
    process_id: int | None = setting(
        "this process's index, with --coordinator", between=(0, 10**5), default=None
    )
    local_device_ids: tuple[int, ...] = setting("the GPUs that this process takes", default=())
    peer_timeout: int = setting("seconds to wait for a host", between=(1, 86_400), default=300)
    cpu_devices: int | None = setting(
        "JAX devices to split the CPU into", between=(1, 256), default=None
    )
    compilation_cache: str | None = setting("folder to keep compiled programs in", default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        ids = self.local_device_ids
        if ids and (not self.distributed or min(ids) < 0 or len(set(ids)) < len(ids)):
            raise InputError(
                f"--local_device_ids={show(ids)}: must be different numbers from 0 up, "
                "and given with --distributed"
            )
        explicit = (self.coordinator, self.num_processes, self.process_id)
        if explicit == (None, None, None):
            return
        if not self.distributed or None in explicit:
            raise InputError(
                "--coordinator, --num_processes and --process_id: "
                "must be given all together, and with --distributed"
            )
        host, _, port = str(self.coordinator).rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"--coordinator={self.coordinator}: must be HOST:PORT")
        if (self.process_id or 0) >= (self.num_processes or 0):
            raise InputError(
                f"--process_id={self.process_id}: must be below "
                f"--num_processes={self.num_processes}"
            )


def options_and_choices(settings: Values, workdir: object) -> tuple[Options, Values]:
    """Splits the keywords of a Python call into its `Options` and the remaining run settings."""
    options = Options.of(settings)
    if of_process := settings.keys() & vars(Cluster()):
        raise InputError(
            f"{min(of_process)}: sets up the whole process, which posjax leaves to you. Before JAX "
            "is first used, call jax.config.update or jax.distributed.initialize"
        )
    for name in ("tensorboard", "profile"):
        if getattr(options, name) and workdir is None:
            raise InputError(f"{named(name, True)}: needs a {named('workdir')} to write to")
    return options, {name: value for name, value in settings.items() if name not in vars(options)}
