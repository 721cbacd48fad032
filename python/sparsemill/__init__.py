"""Recommenders, click models and graph models, from a table to answers.

    model = sparsemill.train(frame, out="runs/shop")
    model.recommend(["7", "42"], k=10)

`sparsemill.torch` keeps the embeddings of your own PyTorch model on sparsemill's servers.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._cluster import Cluster, Connection, connect
from ._errors import Error, InputError, Interrupted, RunError
from ._model import Model, load
from ._native import VERSION
from ._training import train, tune

__version__ = VERSION
__all__ = [
    "Cluster",
    "Connection",
    "Error",
    "InputError",
    "Interrupted",
    "Model",
    "RunError",
    "connect",
    "load",
    "train",
    "tune",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        # PyTorch is optional, and slow to import.
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
