import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest

from optuna_mn._log import quietly


@pytest.fixture
def said(caplog):
    with caplog.at_level(logging.INFO, "optuna"):
        logging.getLogger("optuna").addHandler(caplog.handler)
        yield caplog
        logging.getLogger("optuna").removeHandler(caplog.handler)


def test_only_the_study_that_is_made_quietly_is_not_announced(said):
    with quietly(), ThreadPoolExecutor() as threads:
        optuna.create_study(study_name="ours")
        threads.submit(optuna.create_study, study_name="beside").result()
    optuna.create_study(study_name="later")
    assert [message.split()[-1] for message in said.messages] == ["beside", "later"]


def test_threads_that_are_quiet_together_leave_the_verbosity_as_it_was(said):
    has_entered, may_leave = threading.Event(), threading.Event()

    def leave_last():
        with quietly():
            has_entered.set()
            may_leave.wait(10)

    with ThreadPoolExecutor() as threads:
        with quietly():
            threads.submit(leave_last)
            assert has_entered.wait(10)
        may_leave.set()
    assert optuna.logging.get_verbosity() == logging.INFO
