import signal
import time

import pytest

from kiln.signals import Stopped, StopSignal


def test_a_deferred_signal_waits_for_the_check_and_only_a_later_ctrl_c_does_not(monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    with StopSignal().listening() as stop, stop.deferred():
        stop.check()
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            signal.raise_signal(number)
        with pytest.raises(Stopped, match="SIGTERM"):
            stop.check()
        monkeypatch.setattr("kiln.signals._ECHO_SECONDS", 0)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Stopped):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == before


def test_a_deferred_signal_interrupts_as_soon_as_nothing_is_unsaved(monkeypatch):
    monkeypatch.setattr("kiln.signals._GRACE_SECONDS", 0.02)
    saved = []
    with (
        pytest.raises(Stopped, match="SIGUSR1"),
        StopSignal().listening() as stop,
        stop.deferred(unless=lambda: bool(saved)),
    ):
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.2)
        saved.append(True)
        time.sleep(30)
    assert saved


def test_a_stop_that_a_library_turns_into_an_error_is_still_a_stop():
    with pytest.raises(Stopped) as caught, StopSignal().listening():
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException as error:
            raise ImportError from error
    assert caught.value.exit_status == 130
