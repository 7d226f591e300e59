"""Made-up studies to export, and the reading of the files that they give."""

import csv
import datetime
import html
import json
import re
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution

from harness.searching import journal

BEGAN = 1_700_000_000
HOUR = 3600


def new_study(name="test", **arguments):
    """In the journal that `export` opens by default."""
    return optuna.create_study(study_name=name, storage=journal("optuna-mn.journal"), **arguments)


def add(study, value=None, params=None, *, state=None, ranges=None, reports=(), **more):
    """`failure` is its record, and `ran` its start and end in hours, and then its slots."""
    params, ran, failure = params or {}, more.pop("ran", None), more.pop("failure", None)
    system, user = dict(more.pop("system", {})), dict(more.pop("user", {}))
    if ran:
        start, end, *slots = ran
        stretch = {"start": BEGAN + start * HOUR, "end": None, "hosts": {"n1": slots}}
        stretch |= {"period": [BEGAN, 4], "gpus": more.pop("gpus", 0)}
        system["optuna_mn:placement"] = [stretch]
    trial = optuna.create_trial(
        state=optuna.trial.TrialState[state or ("FAIL" if failure else "COMPLETE")],
        values=None if value is None else np.array(value, float, ndmin=1).tolist(),
        params=params,
        distributions={k: CategoricalDistribution([v]) for k, v in params.items()} | (ranges or {}),
        intermediate_values=dict(enumerate(reports)),
        user_attrs=user | ({"optuna_mn:failure": failure} if failure else {}),
        system_attrs=system,
        **more,
    )
    if ran:
        trial.datetime_start = datetime.datetime.fromtimestamp(BEGAN + start * HOUR)
        trial.datetime_complete = datetime.datetime.fromtimestamp(BEGAN + end * HOUR)
    study.add_trial(trial)


def exported(here, name, options=""):
    code, output = here(f"export {name} {options}")
    assert code == 0, output
    return Path(name).read_bytes().decode()


def rows_of(here, options=""):
    return list(csv.DictReader(exported(here, "a.csv", options).splitlines(keepends=True)))


class Section:
    def __init__(self, markup):
        data = r'(?s)<script type="application/json">(.*?)</script>'
        self.plots = list(map(json.loads, re.findall(data, markup)))
        self.text = html.unescape(re.sub("<[^>]*>", "", re.sub(data, "", markup)))
        self.rows = [
            list(map(html.unescape, re.findall("(?s)<t[hd]>(.*?)</t[hd]>", row)))
            for row in re.findall("(?s)<tr>(.*?)</tr>", markup)
        ]

    def points(self, plot=0):
        """For each name in the legend, the points of its traces."""
        points = {}
        for trace in self.plots[plot]["data"]:
            points.setdefault(trace["name"], []).extend(zip(trace["x"], trace["y"], strict=True))
        return points


def report_of(here, options=""):
    """The page's sections by their headings. The one above the first heading is under ""."""
    body = exported(here, "a.html", options).partition("</h1>")[2].partition("<script>")[0]
    parts = ["", *re.split("<h2>(.*?)</h2>", body)]
    return {html.unescape(k): Section(v) for k, v in zip(parts[::2], parts[1::2], strict=True)}
