"""The methods that are scored: checkpoints, module instances and directories of outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.external_pair import correlate_thumbnails
from uhdm_tools.evaluation.output_matching import match_outputs
from uhdm_tools.imaging.read import read_metadata, read_photo
from uhdm_tools.imaging.transforms import apply_orientation
from uhdm_tools.loading.pair_scores import Predictor
from uhdm_tools.loading.pairs import PairFiles, crop_scored_region
from uhdm_tools.models.bundled import resolve_checkpoint_path
from uhdm_tools.models.catalog import get_model_name
from uhdm_tools.models.checkpoint import Checkpoint, load_checkpoint, select_model_source
from uhdm_tools.models.options import ModelSource
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.models.user_network import as_network
from uhdm_tools.runtime.device import get_precision_name

MethodSource = Path | nn.Module
"""A checkpoint, a directory of outputs, or a module with its weights."""

# Values of the EXIF orientation tag.
_IDENTITY_ORIENTATION = 1
_QUARTER_ROTATIONS = (6, 8)
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Method:
    """A loaded method.

    Attributes:
        label: Its path, or the name of a module instance.
        restorer: None for a directory of outputs.
        training: The training state that its checkpoint stores.
    """

    label: str
    predict: Predictor
    restorer: Restorer | None = None
    training: dict[str, Any] = field(default_factory=dict)

    def describe(self) -> str:
        if self.restorer is None:
            return f"the images in {self.label}"
        return f"{self.label} ({get_model_name(self.restorer.model)}, {get_precision_name(self.restorer.dtype)})"


def load_methods(
    sources: Mapping[str, MethodSource],
    models: Sequence[str] | Mapping[str, ModelSource] | ModelSource,
    pairs: Sequence[PairFiles],
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Method]:
    """Load each of `sources`, by name. `models` is the value of the setting `model`.

    Raises:
        UserError: A method cannot be loaded, or one of `models` is ambiguous or is used by no checkpoint.
    """
    assigned_models, shared_models = _partition_models(models, list(sources))
    unused_models = [model for model in shared_models if model not in sources.values()]
    methods = {}
    for name, source in sources.items():
        if isinstance(source, nn.Module):
            label, checkpoint = "a module instance", Checkpoint(as_network(source))
        elif _is_output_directory(source):
            methods[name] = Method(str(source), partial(_read_output, match_outputs(source, pairs)))
            continue
        else:
            path = resolve_checkpoint_path(source)
            if name in assigned_models:
                model: ModelSource | None = assigned_models.pop(name)
            else:
                model = _select_model(name, path, shared_models, is_only_method=len(sources) == 1)
            unused_models = [other for other in unused_models if other is not model]
            label, checkpoint = str(source), load_checkpoint(path, model)
        restorer = Restorer(checkpoint.model, device, dtype)
        methods[name] = Method(label, partial(_predict_output, restorer), restorer, checkpoint.training)
    for model in (*assigned_models.values(), *unused_models):
        raise UserError(f"--model {_describe_model(model)} is not the network of any checkpoint: add one, or omit it.")
    return methods


def _is_output_directory(path: Path) -> bool:
    """A run directory is not one. It goes to `load_checkpoint`, whose error says which file in it to name."""
    return path.is_dir() and not (path / "last.pt").is_file()


def _partition_models(
    models: Sequence[str] | Mapping[str, ModelSource] | ModelSource, method_names: Sequence[str]
) -> tuple[dict[str, ModelSource], list[ModelSource]]:
    """Return the models that are assigned to a method, by its name, and the models that any method may use."""
    if callable(models):
        return {}, [models]
    if isinstance(models, Mapping):
        for name in models.keys() - method_names:
            raise UserError(f"--model names the method {name!r}: choose from {', '.join(method_names)}.")
        return dict(models), []
    assigned_models: dict[str, ModelSource] = {}
    shared_models: list[ModelSource] = []
    for model in dict.fromkeys(models):
        name = max((name for name in method_names if model.startswith(f"{name}=")), key=len, default="")
        if not name:
            shared_models.append(model)
        elif name in assigned_models:
            raise UserError(f"--model is given twice for the method {name!r}: remove one.")
        else:
            assigned_models[name] = model.removeprefix(f"{name}=")
    return assigned_models, shared_models


def _select_model(name: str, path: Path, models: Sequence[ModelSource], is_only_method: bool) -> ModelSource | None:
    """Return the one of `models` that the checkpoint at `path` loads with, or None if it needs none."""
    if is_only_method and len(models) == 1:
        return models[0]
    selected = select_model_source(path, models)
    if selected is None or len(models) == 1:
        return selected
    # Two versions of a class can have the same name and tensors, and differ in `forward`.
    matches, causes = [], []
    for model in models:
        try:
            load_checkpoint(path, model)
            matches.append(model)
        except UserError as error:
            causes.append(f"With --model {_describe_model(model)}: {error}")
    if len(matches) > 1:
        first, second = map(_describe_model, matches[:2])
        raise UserError(f"{path} loads with both {first} and {second}: assign one, as in --model '{name}={first}'.")
    if not matches:
        raise UserError("\n".join([f"{path} loads with no --model.", *causes]))
    return matches[0]


def _describe_model(model: ModelSource) -> str:
    return model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)


def _predict_output(restorer: Restorer, pair: PairFiles, moire: np.ndarray) -> np.ndarray:
    return restorer.predict(moire)


def _read_output(output_paths: Mapping[PairFiles, Path], pair: PairFiles, moire: np.ndarray) -> np.ndarray:
    """Return the part of the pair's output file that corresponds to `moire`, the scored region of its photo.

    The file may cover the scored region or the full photo, with or without the photo's EXIF orientation applied. If
    several orientations have the right size, the one that correlates best with `moire` is used.
    """
    output = read_photo(output_paths[pair])
    metadata = read_metadata(pair.moire)
    photo_shapes = {(metadata.height, metadata.width)}
    if metadata.orientation in _TRANSPOSING_ORIENTATIONS:
        photo_shapes.add((metadata.width, metadata.height))
    # The output may need the orientation or its inverse. Only the two quarter rotations are not their own inverses.
    orientations = _QUARTER_ROTATIONS if metadata.orientation in _QUARTER_ROTATIONS else (metadata.orientation,)
    candidates = []
    for orientation in sorted({_IDENTITY_ORIENTATION, *orientations}):
        candidate = apply_orientation(output, orientation)
        if candidate.shape != moire.shape and candidate.shape[:2] in photo_shapes:
            candidate = crop_scored_region(pair, candidate)
        if candidate.shape == moire.shape:
            candidates.append(candidate)
    if not candidates:
        raise UserError(
            f"{output_paths[pair]} is {output.shape[1]} x {output.shape[0]} px, but its pair is "
            f"{moire.shape[1]} x {moire.shape[0]} px: save outputs at the size of their inputs."
        )
    return candidates[0] if len(candidates) == 1 else max(candidates, key=partial(correlate_thumbnails, moire))
