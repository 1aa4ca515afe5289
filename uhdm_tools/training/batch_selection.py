"""Combine a run's datasets, synthetic pairs and augmentation into one batch source."""

import filecmp
from dataclasses import dataclass
from pathlib import Path

import torch

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.text import format_count
from uhdm_tools.loading.batch_source import BatchSource
from uhdm_tools.loading.crop_loader import CropLoader
from uhdm_tools.loading.fingerprints import compute_fingerprints
from uhdm_tools.loading.frame_loader import FrameLoader
from uhdm_tools.loading.mixing import AugmentedSource, MixedSource
from uhdm_tools.loading.pairs import PairFiles
from uhdm_tools.synthesis.batches import SyntheticSource
from uhdm_tools.training.data_selection import PairSplits, select_pairs
from uhdm_tools.training.settings import TrainSettings


@dataclass(frozen=True)
class TrainingData:
    """The batches of a run.

    Attributes:
        loaders: One for each dataset. Their pairs bound the crop size.
        description: For the log, such as "50 pairs and pairs synthesized from 20 images".
        synthetic_paths: The clean images that pairs are synthesized from.
    """

    source: BatchSource
    loaders: list[CropLoader]
    description: str
    synthetic_paths: list[Path]


def build_training_data(
    settings: TrainSettings, splits: PairSplits, device: torch.device, context_size: int | None = None
) -> TrainingData:
    """`splits` are those of the first dataset. Later datasets contribute their training pairs only.

    `context_size` is that of the network.
    """
    pair_lists = [splits.train] if splits.train else []
    for directory in settings.datasets[1:]:
        pair_lists.append(_distinguish_names(select_pairs(directory).train, splits.val + splits.test))
    options = {"crops_per_decode": settings.crops_per_decode, "thread_count": settings.workers}
    loaders = [
        FrameLoader(pairs, context_size, **options) if context_size else CropLoader(pairs, **options)
        for pairs in pair_lists
    ]
    sources: list[BatchSource] = [AugmentedSource(loader) if settings.augment else loader for loader in loaders]
    descriptions = [format_count(len(pairs), "pair") for pairs in pair_lists]
    if settings.synthetic:
        synthetic = SyntheticSource(settings.synthetic, device)
        sources.append(synthetic)
        descriptions.append(f"pairs synthesized from {format_count(len(synthetic.paths), 'image')}")
    source = MixedSource(sources, settings.mix_weights) if len(sources) > 1 else sources[0]
    return TrainingData(source, loaders, " and ".join(descriptions), synthetic.paths if settings.synthetic else [])


def _distinguish_names(train_pairs: list[PairFiles], scored_pairs: list[PairFiles]) -> list[PairFiles]:
    """Rename training pairs that share only their name with a scored pair, and reject those that are one."""
    scored = compute_fingerprints(scored_pairs)
    scored_by_size = {scored[pair.name]: pair for pair in scored_pairs}
    for pair, size in zip(train_pairs, compute_fingerprints(train_pairs).values(), strict=True):
        if size in scored_by_size and filecmp.cmp(pair.moire, scored_by_size[size].moire, shallow=False):
            raise UserError(
                f"The training pair {pair.moire} is a val or test pair of the first --dataset, so it would inflate "
                "the scores: drop it from one of the datasets."
            )
    return [pair._replace(name=f"train:{pair.name}") if pair.name in scored else pair for pair in train_pairs]
