"""A failure's kind is told from its exception's class, on whichever rank that was raised."""

import pickle
import threading

import pytest

from optuna_mn import TrialTimeoutError
from optuna_mn._cluster.objective import attempt
from optuna_mn._failure import Failure


def sent(error):
    return pickle.loads(pickle.dumps(Failure.of(error, 0)))


def test_the_class_counts_and_not_its_name_even_if_the_exception_cannot_be_pickled():
    class Slow(TrialTimeoutError):
        pass

    namesake = type("TrialTimeoutError", (Exception,), {})
    errors = [
        TrialTimeoutError(),
        Slow(threading.Lock()),
        namesake(),
        KeyError("TrialTimeoutError"),
    ]

    assert [sent(error).is_a(TrialTimeoutError) for error in errors] == [True, True, False, False]
    assert sent(sent(errors[1]).rebuild()).is_a(TrialTimeoutError)


def test_torchs_errors_have_the_names_that_the_driver_knows_them_by():
    import torch.distributed

    kinds = [torch.distributed.DistBackendError, torch.distributed.DistNetworkError, RuntimeError]

    assert [sent(kind()).is_a(*attempt._CONNECTION_ERRORS) for kind in kinds] == [True, True, False]
    assert sent(torch.AcceleratorError("an illegal memory access")).is_of_a_gpu


@pytest.mark.parametrize(
    ("first", "is_hidden", "expected"),
    [
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), False, True),
        (type("CUDARuntimeError", (RuntimeError,), {})(), False, True),
        (RuntimeError("CUDA error: handled"), True, False),
        (MemoryError(), False, False),
    ],
)
def test_an_error_of_a_gpu_is_found_behind_the_one_that_it_led_to(first, is_hidden, expected):
    error = KeyError("while cleaning up")
    error.__context__, error.__suppress_context__, first.__context__ = first, is_hidden, error

    assert sent(error).is_of_a_gpu == expected
