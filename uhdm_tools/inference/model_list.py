"""`uhdm models`: list the registered networks."""

import inspect
import itertools
import json
from dataclasses import asdict, dataclass
from typing import Any

import torch

from uhdm_tools.core.summary import Summary
from uhdm_tools.inference.model_list_settings import ModelsSettings
from uhdm_tools.models.catalog import build_model, get_config_fields
from uhdm_tools.models.registry import VARIANTS


@dataclass(frozen=True)
class ModelInfo:
    """One registered network. The field names are the keys of `--json`."""

    name: str
    family: str
    description: str
    parameter_count: int
    size_multiple: int
    has_tiled_form: bool
    stages: tuple[str, ...]
    config: dict[str, Any]
    training_defaults: dict[str, Any]


@dataclass(frozen=True)
class ModelsSummary(Summary):
    """The result of `list_models`. The first network of each family is its reference variant."""

    models: list[ModelInfo]

    def describe(self) -> str:
        sections = [_describe_family(list(group)) for _, group in itertools.groupby(self.models, lambda m: m.family)]
        return "\n\n".join(sections) + "\n"

    def get_next_command(self) -> str:
        return "uhdm train --model NAME [--model-config KEY=VALUE]"

    def as_json(self) -> dict[str, Any]:
        return {"models": [asdict(model) for model in self.models]}


def list_models(settings: ModelsSettings) -> ModelsSummary:
    """Describe every registered network, without allocating its weights."""
    return ModelsSummary([_inspect_model(name) for name in VARIANTS])


def _inspect_model(name: str) -> ModelInfo:
    with torch.device("meta"):
        model = build_model(name)
    return ModelInfo(
        name=name,
        family=model.family,
        description=(inspect.getdoc(model) or "").partition("\n")[0],
        parameter_count=sum(parameter.numel() for parameter in model.parameters()),
        size_multiple=model.size_multiple,
        has_tiled_form=model.has_tiled_form,
        stages=model.stages,
        config=get_config_fields(model),
        training_defaults=asdict(model.training_defaults),
    )


def _describe_family(models: list[ModelInfo]) -> str:
    """List the first variant's full config, and how each other one differs."""
    reference = models[0]
    stages = f", {len(reference.stages)} stages" if reference.stages else ""
    defaults = "{loss} loss, {crop_size} px crops, batch size {batch_size}".format(**reference.training_defaults)
    lines = [f"{reference.description} Trains with {defaults}{stages}."]
    for model in models:
        assignments = [
            f"{key}={json.dumps(value, separators=(',', ':'))}"
            for key, value in model.config.items()
            if model is reference or value != reference.config[key]
        ]
        config = " ".join(assignments) or f"the same as {reference.name}"
        lines.append(f"  {model.name:<14} {model.parameter_count:>11,} parameters  {config}")
    return "\n".join(lines)
