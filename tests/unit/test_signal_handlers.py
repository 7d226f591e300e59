"""A handler of the user's that raises while ours are being set or taken away."""

import signal

import pytest

from optuna_mn._lockstep.signals import Signals


@pytest.fixture
def heard():
    """The stop signals that reached the user's handler. The handler of SIGUSR1 raises."""

    def raising(signum, frame):
        raise TimeoutError

    heard = []
    before = {signum: signal.getsignal(signum) for signum in signal.valid_signals()}
    signal.signal(signal.SIGUSR1, raising)
    signal.signal(signal.SIGTERM, lambda signum, frame: heard.append(signum))
    yield heard
    for signum, handler in before.items():
        if signal.getsignal(signum) is not handler:
            signal.signal(signum, handler)


@pytest.mark.parametrize("changes_before", range(8))
def test_it_leaves_stop_signals_to_the_user_again(heard, monkeypatch, changes_before):
    """Four handlers are set, and then put back. SIGUSR1 comes before each change in turn."""
    change, changes, stops = signal.signal, [], []

    def signal_and_change(signum, handler):
        changes.append(signum)
        if len(changes) == changes_before + 1:
            signal.raise_signal(signal.SIGUSR1)
        return change(signum, handler)

    signals, raised = Signals(stops.append, lambda: None), None
    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", signal_and_change)
        try:
            signals.install()
            signals.close()
        except TimeoutError as error:
            raised = error
    signal.raise_signal(signal.SIGTERM)

    assert isinstance(raised or signals.deferred, TimeoutError)
    assert (heard, stops) == ([signal.SIGTERM], [])
    assert signal.set_wakeup_fd(-1) == -1
