"""The places of trials that have skipped a stage."""

import numpy as np

from optuna_mn._sampling.ranking import places_of


def test_results_keep_their_order_where_only_one_trial_has_reported():
    reports, results = np.array([np.nan, 5, np.nan, np.nan]), np.array([4.0, 2, 1, 3])

    assert np.argsort(places_of([reports, results]), kind="stable").tolist() == [2, 1, 3, 0]
