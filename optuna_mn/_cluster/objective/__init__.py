"""Running an objective.

`workload.py` and `attempt.py` run in the driver, and `worker.py` and `link.py` in each rank.
`shipping.py` and `results.py` have a half in each.
"""
