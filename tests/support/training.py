"""Helpers for tests that run training."""

import csv
import itertools

from torch.nn.utils import parameters_to_vector

from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import load_checkpoint


def build_small_esdnet(**changes):
    """Return an ESDNet that trains quickly. Its global residual makes it start as the identity."""
    widths = dict.fromkeys(("encoder_width", "encoder_growth", "decoder_width", "decoder_growth"), 16)
    return build_model("esdnet", **widths | {"sams": 0, "global_residual": True} | changes)


def read_weights(run_directory, name="last.pt"):
    """Return all parameters of a checkpoint as one vector."""
    return parameters_to_vector(load_checkpoint(run_directory / name).model.parameters()).detach()


def read_metrics(run_directory):
    """Return the rows of metrics.csv, as dicts of strings."""
    return list(csv.DictReader((run_directory / "metrics.csv").read_text("utf-8").splitlines()))


def inject_before_call(monkeypatch, owner_class, method_name, call_number, action):
    """Run `action(self)` before call `call_number` of a method, counting from 1."""
    original = getattr(owner_class, method_name)
    call_numbers = itertools.count(1)

    def wrapper(self, *arguments):
        if next(call_numbers) == call_number:
            action(self)
        return original(self, *arguments)

    monkeypatch.setattr(owner_class, method_name, wrapper)
