"""`uhdm train`: resolve the data, the configuration and the run directory, then run the training loop."""

import logging
import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import nn

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import DatasetSettings
from uhdm_tools.core.text import quote_shell_argument
from uhdm_tools.loading.color_space import select_output_color_space
from uhdm_tools.loading.crop_loader import CropLoader
from uhdm_tools.loading.fingerprints import compute_fingerprints
from uhdm_tools.loading.pairs import PairFiles, select_protocol
from uhdm_tools.metrics.vgg import load_vgg16, load_vgg_features
from uhdm_tools.models.catalog import build_model, get_model_name
from uhdm_tools.models.checkpoint import Checkpoint, load_checkpoint
from uhdm_tools.models.network import Network
from uhdm_tools.models.user_network import as_network
from uhdm_tools.runtime.allocator import retain_freed_memory
from uhdm_tools.runtime.device import get_precision_name, select_device, select_dtype
from uhdm_tools.runtime.distributed import DistributedContext, init_distributed
from uhdm_tools.runtime.user_code import is_import_reference
from uhdm_tools.splitting.overlap import SOURCES_KEY, get_trained_fingerprints
from uhdm_tools.training.batch_selection import build_training_data
from uhdm_tools.training.config import TrainConfig, resolve_config
from uhdm_tools.training.data_selection import (
    PairSplits,
    hold_out_validation_pairs,
    select_pairs,
    split_unassigned_pairs,
)
from uhdm_tools.training.loop import TrainLoop
from uhdm_tools.training.losses import MultiScaleLoss, PerceptualLoss, SobelLoss, UserLoss
from uhdm_tools.training.resume import require_compatible_data, require_same_config
from uhdm_tools.training.run_directory import RunDirectory
from uhdm_tools.training.saved_settings import apply_saved_settings
from uhdm_tools.training.schedule import Schedule, TrainProgress
from uhdm_tools.training.schema import (
    ResumeState,
    RunRecord,
    decode_resume_state,
    decode_scores,
    encode_fixed_options,
    encode_settings,
)
from uhdm_tools.training.settings import MIN_CROP_SIZE, TrainSettings
from uhdm_tools.training.source_record import record_sources
from uhdm_tools.training.step import TrainStep, select_compile_mode
from uhdm_tools.training.summary import TrainSummary
from uhdm_tools.training.validation import Validator

log = logging.getLogger(__name__)


def train_model(settings: TrainSettings) -> TrainSummary:
    """Train a network, by default with its paper's hyperparameters, or resume the run in `settings.out`.

    If `settings.model` is a module instance, it receives the final weights.
    """
    run_directory = RunDirectory(settings.out or _get_default_run_path(settings))
    if run_directory.last_checkpoint.exists():
        settings = apply_saved_settings(settings, run_directory)
    with init_distributed(select_device(settings.device)) as distributed, ExitStack() as exit_stack:
        if distributed.is_main:
            for directory in settings.datasets:
                split_unassigned_pairs(directory)
        distributed.barrier()
        splits = select_pairs(settings.datasets[0]) if settings.datasets else PairSplits([], [], [])
        if distributed.is_main:
            exit_stack.enter_context(run_directory.acquire_lock())
        distributed.barrier()

        loop = _build_loop(settings, splits, run_directory, distributed)
        first_step = loop.progress.step
        if settings.tensorboard and distributed.is_main:
            exit_stack.enter_context(run_directory.open_tensorboard(first_step))
        with retain_freed_memory():
            loop.run()
        if distributed.is_main:
            run_directory.write_history(loop.progress.history, force_plot=True)
    if isinstance(settings.model, nn.Module):
        as_network(settings.model).load_state_dict(loop.model.state_dict())
    return _build_summary(settings, loop, first_step)


def _get_default_run_path(settings: TrainSettings) -> Path:
    model_name = get_model_name(_load_initial_checkpoint(settings).model)
    return Path("runs", model_name.replace(" ", "-") + ("-tuned" if settings.init else ""))


def _load_initial_checkpoint(settings: TrainSettings) -> Checkpoint:
    """Load `settings.init`, or initialize a network from `settings.seed` without changing torch's global RNG state."""
    if settings.init is None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            return Checkpoint(
                build_model("esdnet" if settings.model is None else settings.model, **settings.model_overrides)
            )
    return load_checkpoint(settings.init, settings.model, settings.model_overrides)


def _build_loop(
    settings: TrainSettings,
    splits: PairSplits,
    run_directory: RunDirectory,
    distributed: DistributedContext,
) -> TrainLoop:
    """Validate the run, restore its state if `run_directory` has a checkpoint, and write settings.json."""
    protocol = select_protocol(splits.train)
    resumed = None
    if run_directory.last_checkpoint.exists():
        model, resumed = _load_resume_state(settings, run_directory)
        initial = Checkpoint(model)  # The run's record has what --init contributed, so that file may be gone.
    else:
        initial = _load_initial_checkpoint(settings)
        model = initial.model
    config = resolve_config(settings, model, protocol, distributed.world_size)
    if resumed:
        require_same_config(run_directory.root, resumed.record, config)

    uses_holdout = not splits.val and (config.needs_validation or (resumed is not None and resumed.record.uses_holdout))
    if uses_holdout:
        if not settings.datasets:
            raise UserError(
                "--keep-best and the plateau schedule validate on real pairs: add --dataset, or use "
                "--schedule one-cycle without --keep-best."
            )
        previous_names = set(resumed.record.val_names) if resumed else ()
        splits = hold_out_validation_pairs(settings.datasets[0], splits, previous_names)
    data = build_training_data(settings, splits, distributed.device, model.context_size)
    fingerprints = dict(data.source.fingerprints)
    record = RunRecord(
        fixed_options=encode_fixed_options(config),
        protocol=protocol,
        fingerprints=(resumed.record.fingerprints if resumed else {}) | fingerprints,
        init_fingerprints=resumed.record.init_fingerprints if resumed else get_trained_fingerprints(initial.training),
        pair_count=len(fingerprints),
        val_names=[pair.name for pair in splits.val],
        uses_holdout=uses_holdout,
        output_color_space=select_output_color_space(settings.datasets),
        sources=resumed.record.sources if resumed else initial.training.get(SOURCES_KEY, {}),
    )
    if resumed:
        require_compatible_data(run_directory.root, resumed.record, splits, fingerprints)
    _check_scored_pairs(splits.val + splits.test)
    crop_sizes = [
        _resolve_crop_size(phase.crop_size, data.loaders, model.size_multiple, option_name)
        for phase, option_name in zip(
            config.phases, ["--crop"] if model.stages else ["--crop", "--second-crop"], strict=False
        )
    ] * max(1, len(model.stages))

    progress = resumed.progress if resumed else TrainProgress()
    schedule = Schedule(config, progress, data.source.epoch_size)
    train_step = _build_train_step(settings, schedule, model, distributed)
    if resumed:
        train_step.load_state(resumed.step_state)
        if resumed.record.val_names != record.val_names:  # Scores on different pairs are not comparable.
            progress.best_psnr = progress.plateau_psnr = -math.inf
    if distributed.is_main:  # Only this rank saves checkpoints.
        record = record_sources(record, settings, splits, data.synthetic_paths, is_resumed=resumed is not None)
        run_directory.write_settings(encode_settings(settings, config, crop_sizes, protocol, splits, train_step))

    loop = TrainLoop(
        model=model,
        train_step=train_step,
        schedule=schedule,
        batch_source=data.source,
        crop_sizes=crop_sizes,
        validators={
            split: Validator(split, pairs, protocol, distributed, settings.validate_pairs)
            for split, pairs in (("val", splits.val), ("test", splits.test))
            if pairs
        },
        run_directory=run_directory,
        record=record,
        checkpoint_seconds=settings.checkpoint_seconds,
    )
    _log_start(loop, data.description, is_resumed=resumed is not None)
    return loop


def _load_resume_state(settings: TrainSettings, run_directory: RunDirectory) -> tuple[Network, ResumeState]:
    try:
        checkpoint = load_checkpoint(run_directory.last_checkpoint, settings.model, settings.model_overrides)
    except UserError as error:
        raise UserError(f"{error} To start a new run instead of resuming, use another --out.") from error
    state = decode_resume_state(checkpoint.training)
    if state is None:
        raise UserError(
            f"{run_directory.last_checkpoint} has weights but no training state to resume: pass it as --init, with "
            "another --out."
        )
    return checkpoint.model, state


def _check_scored_pairs(pairs: list[PairFiles]) -> None:
    """Fail on a missing val or test file now instead of at the end of the run."""
    compute_fingerprints(pairs)
    if not pairs:
        log.warning("There are no val or test pairs, so this run will have no scores.")


def _resolve_crop_size(requested_size: int, loaders: list[CropLoader], size_multiple: int, option_name: str) -> int:
    """Return the largest multiple of `size_multiple` that is at most `requested_size` and fits every pair."""
    if requested_size % size_multiple:
        nearest_size = max(1, round(requested_size / size_multiple)) * size_multiple
        raise UserError(
            f"{option_name} {requested_size} is not a multiple of {size_multiple}, which this network requires: "
            f"use {nearest_size}."
        )
    sized_pairs = [item for loader in loaders for item in zip(loader.sizes, loader.pairs, strict=True)]
    if not sized_pairs:
        return requested_size
    (width, height), pair = min(sized_pairs, key=lambda item: min(item[0]))
    crop_size = min(requested_size, min(width, height) // size_multiple * size_multiple)
    min_size = max(size_multiple, MIN_CROP_SIZE)
    if crop_size < min_size:
        raise UserError(
            f"{pair.moire} is {width} x {height} px, below the minimum crop size of {min_size} px: drop that pair."
        )
    if crop_size < requested_size:
        log.warning(
            "%s is reduced from %d to %d px to fit the smallest pair, %s (%d x %d px).",
            *(option_name, requested_size, crop_size, pair.moire, width, height),
        )
    return crop_size


def _build_train_step(
    settings: TrainSettings, schedule: Schedule, model: Network, distributed: DistributedContext
) -> TrainStep:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"{schedule.config.model} has no trainable parameters: register its layers as attributes.")
    torch.backends.cudnn.benchmark = True  # The input size is constant, so kernel autotuning runs only once.
    remaining_steps = None if schedule.last_step is None else schedule.last_step - schedule.progress.step
    return TrainStep(
        model,
        _build_loss(settings, schedule.config, model),
        distributed,
        select_dtype(settings.precision, distributed.device),
        accumulation_steps=settings.accumulate,
        compile_mode=select_compile_mode(settings.compile, model, distributed, remaining_steps),
    )


def _build_loss(settings: TrainSettings, config: TrainConfig, model: Network) -> nn.Module:
    vgg_weights = settings.vgg_weights
    if settings.loss is not None and settings.has_user_loss:
        return UserLoss(settings.loss, config.loss_config)
    if config.loss == "native":
        return model.build_loss(partial(load_vgg_features, vgg_weights))
    if config.loss == "perceptual":
        return MultiScaleLoss(PerceptualLoss(load_vgg16(vgg_weights, config.vgg_block)), config.loss_weight)
    return MultiScaleLoss(SobelLoss() if config.loss == "sobel" else None, config.loss_weight)


def _log_start(loop: TrainLoop, data_description: str, *, is_resumed: bool) -> None:
    log.info(
        "Training %s on %s%s: %s loss, batch size %d, %d px crops, %s on %s.",
        loop.config.model,
        data_description,
        f", resuming at step {loop.progress.step}" if is_resumed else "",
        loop.config.loss,
        loop.schedule.phase.batch_size,
        loop.crop_sizes[loop.progress.phase_index],
        get_precision_name(loop.train_step.dtype),
        loop.distributed.device.type,
    )


def _build_summary(settings: TrainSettings, loop: TrainLoop, first_step: int) -> TrainSummary:
    progress, run_directory = loop.progress, loop.run_directory
    checkpoint = run_directory.last_checkpoint if progress.best_step is None else run_directory.best_checkpoint
    checkpoint_option = f"--checkpoint {quote_shell_argument(checkpoint)}"
    if isinstance(settings.model, str) and is_import_reference(settings.model):
        checkpoint_option += f" --model {quote_shell_argument(settings.model)}"
    if "test" in loop.validators:
        next_command = DatasetSettings(dataset=settings.datasets[0]).format_command(f"eval {checkpoint_option}")
    else:
        next_command = f"uhdm restore PHOTOS {checkpoint_option} --out DIR"
    return TrainSummary(
        model=loop.config.model,
        run_directory=run_directory.root,
        checkpoint=checkpoint,
        step_count=progress.step,
        new_step_count=progress.step - first_step,
        val=decode_scores(progress.history[-1], "val"),
        test=decode_scores(progress.history[-1], "test"),
        test_digest=loop.record.test_digest,
        best_step=progress.best_step,
        converged=progress.converged,
        is_approximate=loop.has_approximate_scores,
        next_command=next_command,
        is_main_rank=loop.distributed.is_main,
    )
