"""Telling the user's files from those of libraries."""

import json
import os

import optuna
import pytest

from optuna_mn._stack import is_library


@pytest.mark.parametrize(
    "file", [json.__file__, optuna.__file__, "/usr/lib/python3/dist-packages/a.py", "<frozen os>"]
)
def test_a_library(file):
    assert is_library(file)


@pytest.mark.parametrize(
    "folder", ["/home/a/ml-packages", "/a/my-site-packages", f"{os.path.dirname(os.__file__)}-mine"]
)
def test_a_project_whose_folder_is_named_like_one(folder):
    assert not is_library(f"{folder}/model.py")
