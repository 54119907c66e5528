"""Tests that need a program or a privilege skip on a user's machine, and fail in CI."""

import importlib.util
import os
import shutil

import pytest


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_programs(*names):
    for name in names:
        need(shutil.which(name), f"the program {name}")


def need_modules(*names):
    for name in names:
        need(importlib.util.find_spec(name), f"the Python package {name}")
