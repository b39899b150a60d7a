"""As host 1 of 2, against a scripted host 0. `test_hosts.py` has the real store."""

import queue

import jax
import pytest

from posjax.distributed import heartbeat
from posjax.errors import InputError


@pytest.fixture
def other_host(monkeypatch):
    """It beats whenever this one does, until its last beat."""

    def script(last_beat=10**6, **folders):
        values = {f"posjax/{folder}/0": text for folder, text in folders.items()}

        class Store:
            def key_value_set(self, key, value, allow_overwrite):
                values[key] = value
                if key == "posjax/beats/1":
                    values["posjax/beats/0"] = str(min(int(value), last_beat))

            def key_value_dir_get(self, folder):
                return [entry for entry in values.items() if entry[0].startswith(folder)]

        monkeypatch.setattr(heartbeat, "key_value_store", lambda: (Store(), False))

    monkeypatch.setattr(heartbeat, "_LONGEST_PAUSE", 0.02)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    return script


def test_the_alarm_rings_only_when_a_host_stops_beating(other_host):
    causes = queue.Queue()
    other_host()
    with heartbeat.watching(1, causes.put), pytest.raises(queue.Empty):
        causes.get(timeout=2.5)
    other_host(last_beat=3)
    with heartbeat.watching(1, causes.put):
        assert "silent for --peer_timeout=1 s" in causes.get(timeout=30)


def test_another_hosts_error_is_named(other_host):
    causes = queue.Queue()
    other_host(failures="no dataset")
    with heartbeat.watching(300, causes.put):
        assert causes.get(timeout=30) == "host 0 failed (no dataset)"


@pytest.mark.parametrize(
    ("script", "error", "cause", "traced"),
    [
        ({}, InputError("no dataset"), ["host 1 failed (no dataset)"], False),
        ({}, KeyError(3), ["host 1 failed (KeyError: 3)"], True),
        (
            {"last_beat": 0},
            OSError("reset"),
            ["lost contact with another host (OSError: reset)"],
            False,
        ),
        ({"failures": "", "last_beat": 0}, InputError("after the other has finished"), [], False),
        ({"failures": "bad flag"}, InputError("bad flag"), [], False),
        (
            {"failures": "bug", "verdicts": "host 0 failed"},
            OSError("reset"),
            ["host 0 failed"],
            False,
        ),
    ],
)
def test_an_error_here_is_blamed_on_its_cause(script, error, cause, traced, other_host, capsys):
    causes = []
    other_host(**script)
    with heartbeat.watching(300, causes.append) as report:
        report(error)
    assert causes == cause
    assert (type(error).__name__ in capsys.readouterr().err) == traced
