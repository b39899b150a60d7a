import threading

import jax
import orbax.checkpoint as ocp
import pytest

from posjax.cluster import heartbeat


class TwoHostStore:
    """The other host beats whenever this one does, until its last beat."""

    def __init__(self, last_beat):
        self.last_beat, self.values = last_beat, {}

    def key_value_set(self, key, value, allow_overwrite):
        self.values = {key: value, "other": str(min(int(value), self.last_beat))}

    def key_value_dir_get(self, folder):
        return list(self.values.items())


@pytest.mark.parametrize(("last_beat", "rings"), [(3, True), (10**6, False)])
def test_the_alarm_rings_only_when_a_host_stops_beating(monkeypatch, last_beat, rings):
    store, alarm = TwoHostStore(last_beat), threading.Event()
    monkeypatch.setattr(ocp.multihost, "get_jax_distributed_client", lambda: store)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with heartbeat.watching(1, alarm.set):
        assert alarm.wait(30 if rings else 2.5) == rings
