"""Importing the class that a user names as module:Class, and every file of one of our folders."""

import importlib
import importlib.machinery
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

from asrloss._files import only_file

IMPORT_PATH = re.compile(r"\w+(?:\.\w+)*:\w+")


def import_named(path: str, setting: str) -> Any:
    """The object at `path`, from an installed module or the current folder.

    Errors begin with `setting`, such as "model.type=my_model:Net".
    """
    *modules, name = re.split("[:.]", path)
    here = os.getcwd()
    # As `python -m asrloss` has it, but last, so that a file here hides no installed package.
    if here not in sys.path:
        sys.path.append(here)
    # Which of two modules would be imported depends on how the command was started.
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    specs = (importlib.machinery.PathFinder.find_spec(modules[0], at) for at in ([here], others))
    files = [Path(spec.origin) for spec in specs if spec and spec.origin]
    only_file(files, f"{setting}: {modules[0]}", "rename one, or start in another folder")
    try:
        return getattr(importlib.import_module(".".join(modules)), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{setting}: {error}") from error


def import_folder(package: str) -> None:
    for module in pkgutil.iter_modules(sys.modules[package].__path__, f"{package}."):
        importlib.import_module(module.name)
