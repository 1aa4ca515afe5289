"""`uhdm train` end to end, on a small network."""

import errno
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from matplotlib.figure import Figure

from tests.support.synthetic_datasets import add_pairs, make_scene
from tests.support.training import build_small_esdnet, inject_before_call, read_metrics, read_weights
from uhdm_tools import Dataset, SplitSettings, TrainSettings, split_dataset, train_model
from uhdm_tools.core.errors import UserError
from uhdm_tools.loading.pairs import list_pairs
from uhdm_tools.metrics import vgg
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import load_checkpoint, save_checkpoint
from uhdm_tools.runtime import device
from uhdm_tools.training import run, run_directory, schedule
from uhdm_tools.training.losses import MultiScaleLoss
from uhdm_tools.training.step import TrainStep
from uhdm_tools.training.validation import Validator

BASE_SETTINGS = {
    "loss": "l1",
    "crop": 32,
    "steps": 8,
    "learning_rate": 1e-3,
    "validate_every": 2,
    "device": "cpu",
    "precision": "fp32",
    "crops_per_decode": 3,
    "checkpoint_seconds": 10**9,
}
# Runs the command without the packages that a GPU machine may lack, and blocks before step 5.
BLOCKING_SCRIPT = """
import itertools, sys
sys.modules.update(dict.fromkeys(["rawpy", "reportlab", "pillow_heif"]))
from uhdm_tools.cli.main import main
from uhdm_tools.training.step import TrainStep
original, call_numbers = TrainStep.train_batch, itertools.count(1)
TrainStep.train_batch = lambda *arguments: input("blocked\\n") if next(call_numbers) == 5 else original(*arguments)
main()
"""
SINGLE_THREAD_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module", autouse=True)
def use_single_thread():
    """Bit-exact comparisons need the same reduction order here and in child processes."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module", autouse=True)
def initial_checkpoint(tmp_path_factory):
    """The default `--init` of this module's runs."""
    path = BASE_SETTINGS["init"] = tmp_path_factory.mktemp("initial") / "initial.pt"
    torch.manual_seed(0)
    save_checkpoint(path, build_small_esdnet())
    return path


@pytest.fixture(autouse=True)
def stub_plotting(monkeypatch):
    """Plotting is slower than these runs. `reference` has module scope, so it is set up without this stub."""
    monkeypatch.setattr(run_directory, "plot_curves", lambda history: Figure((0.1, 0.1)))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Six training pairs, which give three steps per epoch, and three test pairs."""
    root = tmp_path_factory.mktemp("dataset")
    add_pairs(root, [make_scene(seed, 90 + seed, 70) for seed in range(9)])
    split_dataset(SplitSettings(dataset=root, test=3))
    return root


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "dataset", symlinks=True)


@pytest.fixture(scope="module")
def reference(dataset, tmp_path_factory):
    """The summary of an uninterrupted run with `BASE_SETTINGS`."""
    return run_training(dataset, tmp_path_factory.mktemp("reference"))


def run_training(dataset, out, **changes):
    return train_model(TrainSettings(dataset=dataset, out=out, **BASE_SETTINGS | changes))


def build_arguments(dataset, out, **changes):
    settings = {"dataset": dataset, "out": out, **BASE_SETTINGS | changes}
    return ["train", *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())]


def read_resolved_settings(directory):
    return json.loads((directory / "settings.json").read_bytes())["resolved"]


def have_equal_weights(first_directory, second_directory):
    return torch.equal(read_weights(first_directory), read_weights(second_directory))


def test_default_run_splits_the_dataset_and_reduces_the_crop_size(uhdm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_pairs(tmp_path / "dataset", [make_scene(seed, 96, 70 + seed) for seed in range(10)])
    torch.save(vgg.Vgg16(1).state_dict(), "vgg.pth")
    result = uhdm("train", "--steps", 1, "--vgg-weights", "vgg.pth", "--vgg-block", 1, "--precision", "fp32")
    assert "uhdm split" in result.stderr
    assert "--crop is reduced from 768 to 64" in result.stderr
    assert "(input " in result.stdout
    assert "Next: uhdm eval --checkpoint" in result.stdout
    directory = tmp_path / "runs/esdnet"
    resolved = read_resolved_settings(directory)
    assert (resolved["loss"], resolved["pairs"]) == ("perceptual", {"train": 9, "val": 0, "test": 1})
    assert not (directory / "best.pt").exists()


def test_run_writes_curves_and_samples(reference):
    assert (reference.run_directory / "curves.png").stat().st_size > 10_000
    sample_names = sorted(path.name for path in (reference.run_directory / "samples").iterdir())
    assert sample_names == ["step-0000006.jpg", "step-0000008.jpg"]


def test_training_improves_psnr_and_scores_match_eval(uhdm, dataset, tmp_path):
    summary = run_training(dataset, tmp_path, steps=100, learning_rate=3e-3, schedule="one-cycle", validate_every=99)
    scores = summary.test
    assert scores.psnr > scores.input_psnr + 1
    report = json.loads(uhdm("eval", "--dataset", dataset, "--checkpoint", summary.checkpoint, "--json").stdout)
    expected = [report[role][metric] for role in ("output", "input") for metric in ("psnr", "ssim")]
    assert [scores.psnr, scores.ssim, scores.input_psnr, scores.input_ssim] == pytest.approx(expected, abs=1e-3)


def test_extended_run_equals_an_uninterrupted_run(dataset, reference, tmp_path):
    run_training(dataset, tmp_path, steps=4)
    assert not have_equal_weights(tmp_path, reference.run_directory)
    assert run_training(dataset, tmp_path).new_step_count == 4
    assert have_equal_weights(tmp_path, reference.run_directory)
    repeated = run_training(dataset, tmp_path)
    assert "already ended" in str(repeated)
    assert repeated.test == reference.test


@pytest.mark.parametrize(
    ("owner_class", "method_name", "call_number", "remaining_steps"),
    [(TrainStep, "train_batch", 5, 3), (Validator, "score_model", 1, 2)],
)
def test_sigint_saves_and_resumes_exactly(
    uhdm, dataset, reference, tmp_path, monkeypatch, owner_class, method_name, call_number, remaining_steps
):
    inject_before_call(monkeypatch, owner_class, method_name, call_number, lambda _: signal.raise_signal(signal.SIGINT))
    handler = signal.getsignal(signal.SIGINT)
    assert uhdm(*build_arguments(dataset, tmp_path), ok=False).exit_code == 130
    assert signal.getsignal(signal.SIGINT) is handler
    assert run_training(dataset, tmp_path).new_step_count == remaining_steps
    assert have_equal_weights(tmp_path, reference.run_directory)
    assert read_metrics(tmp_path) == read_metrics(reference.run_directory)


def test_concurrent_run_is_rejected_and_killed_run_resumes_exactly(dataset, reference, tmp_path):
    command = [sys.executable, "-c", BLOCKING_SCRIPT, *build_arguments(dataset, tmp_path, checkpoint_seconds=0)]
    with subprocess.Popen(
        command, env=SINGLE_THREAD_ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "blocked\n"
            with pytest.raises(UserError, match="Another `uhdm train`"):
                run_training(dataset, tmp_path)
        finally:
            child.kill()
    (tmp_path / ".partial-0123.pt").write_bytes(b"truncated")
    assert run_training(dataset, tmp_path).new_step_count == 4
    assert have_equal_weights(tmp_path, reference.run_directory)
    assert read_metrics(tmp_path) == read_metrics(reference.run_directory)
    assert not list(tmp_path.glob(".partial-*"))


@pytest.mark.skipif(os.name == "nt", reason="requires RLIMIT_FSIZE")
def test_full_disk_is_reported_and_preserves_the_checkpoint(dataset, reference, tmp_path, monkeypatch):
    import resource

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would truncate .pyc files.
    run_training(dataset, tmp_path, steps=3)
    checkpoint_bytes = (tmp_path / "last.pt").read_bytes()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint_bytes) // 2, hard_limit))
    try:
        with pytest.raises(OSError) as caught:
            run_training(dataset, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "last.pt"))
    assert (tmp_path / "last.pt").read_bytes() == checkpoint_bytes
    run_training(dataset, tmp_path)
    assert have_equal_weights(tmp_path, reference.run_directory)


def assert_matches_reference(directory, reference, initial_checkpoint):
    """Allow for a different summation order: the weights must agree to 2% of the reference's total update."""
    expected_weights = read_weights(reference.run_directory)
    update_norm = (read_weights(initial_checkpoint.parent, initial_checkpoint.name) - expected_weights).norm()
    assert (read_weights(directory) - expected_weights).norm() < 0.02 * update_norm
    # Three pairs do not divide evenly between two ranks, so padding the shards would change both values.
    last_row = read_metrics(directory)[-1]
    assert last_row["test_pairs"] == "3"
    assert float(last_row["test_input_psnr"]) == pytest.approx(reference.test.input_psnr)


def test_two_ranks_equal_one_full_batch(dataset, reference, initial_checkpoint, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]  # any free port
    loopback_name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    result = subprocess.run(
        [sys.executable, *torchrun, "-m", "uhdm_tools", *build_arguments(dataset, tmp_path, batch=1)],
        env=SINGLE_THREAD_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": loopback_name},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Trained") == 1
    assert result.stdout.count("Next:") == 1
    assert_matches_reference(tmp_path, reference, initial_checkpoint)


def test_gradient_accumulation_equals_one_full_batch(dataset, reference, initial_checkpoint, tmp_path):
    run_training(dataset, tmp_path, batch=1, accumulate=2)
    assert_matches_reference(tmp_path, reference, initial_checkpoint)


def test_diverged_weights_never_replace_a_valid_checkpoint(dataset, tmp_path, monkeypatch):
    run_training(dataset, tmp_path, steps=2)
    checkpoint_bytes = (tmp_path / "last.pt").read_bytes()
    # The loss of the next step and the weights after it are finite, but the loss with those weights is not.
    monkeypatch.setattr(schedule.Schedule, "learning_rate", 1e12)
    for checkpoint_seconds in (0, 999):
        with pytest.raises(UserError, match=r"diverged.*--init"):
            run_training(dataset, tmp_path, steps=99, checkpoint_seconds=checkpoint_seconds, validate_every=99)
        assert (tmp_path / "last.pt").read_bytes() == checkpoint_bytes


def test_step_with_non_finite_loss_is_skipped(uhdm, dataset, tmp_path, monkeypatch):
    original, factors = MultiScaleLoss.forward, iter([1, math.nan])
    monkeypatch.setattr(MultiScaleLoss, "forward", lambda *arguments: original(*arguments) * next(factors, 1))
    assert "Step 2 was skipped" in uhdm(*build_arguments(dataset, tmp_path, steps=3)).stderr
    assert read_weights(tmp_path).isfinite().all()
    assert math.isfinite(float(read_metrics(tmp_path)[0]["loss"]))


def test_mbcnn_validates_on_a_holdout_through_both_phases_and_resumes(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "PLATEAU_PATIENCE", 1)
    monkeypatch.setattr(schedule, "PLATEAU_MIN_GAIN_DB", 99)
    save_checkpoint(tmp_path / "mbcnn.pt", build_model("mbcnn", width=4, growth=2))
    settings = {"loss": None, "init": tmp_path / "mbcnn.pt", "validate_every": None, "batch": 4, "learning_rate": 3e-6}
    settings |= {"second_learning_rate": 1.5e-6, "second_batch": 2, "second_crop": 40}
    summary = run_training(dataset, tmp_path / "uninterrupted", **settings, steps=None)
    rows = read_metrics(summary.run_directory)
    rate_by_step = {int(row["step"]): float(row["learning_rate"]) for row in rows}
    assert rate_by_step == {1: 3e-6, 2: 3e-6, 3: 1.5e-6, 5: 1.5e-6, 7: 1.5e-6}
    assert [(row["val_pairs"], row["test_pairs"]) for row in rows] == [("2", "")] * 4 + [("2", "3")]

    best = load_checkpoint(summary.checkpoint).training
    psnr_by_step = {int(row["step"]): float(row["val_psnr"]) for row in rows}
    assert psnr_by_step[best["step"]] == max(psnr_by_step.values())
    assert psnr_by_step[best["step"]] > min(psnr_by_step.values())
    assert set(best["val"]) == {pair.name for pair in list_pairs(dataset, "train")} - set(best["pairs"])

    for steps in (4, None):
        run_training(dataset, tmp_path / "resumed", **settings, steps=steps)
    assert have_equal_weights(tmp_path / "resumed", summary.run_directory)
    assert "has converged" in str(run_training(dataset, summary.run_directory, **settings, steps=99))


def test_fine_tuning_starts_from_the_checkpoint_weights(dataset, reference, tmp_path):
    summary = run_training(dataset, tmp_path, init=reference.checkpoint, learning_rate=0, steps=1)
    assert summary.step_count == 1
    assert have_equal_weights(tmp_path, reference.run_directory)


def test_tensorboard_receives_the_scores(dataset, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    summary = run_training(dataset, tmp_path, steps=1, tensorboard=True)
    (event,) = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("test_psnr")
    assert event.value == pytest.approx(summary.test.psnr)


def test_resuming_requires_the_same_settings_and_compatible_pairs(dataset_copy, tmp_path, monkeypatch):
    directory = run_training(dataset_copy, tmp_path / "run", steps=1).run_directory
    with pytest.raises(UserError, match="--loss l1, not sobel"):
        run_training(dataset_copy, directory, loss="sobel")
    other_dataset = add_pairs(tmp_path / "other", [make_scene(seed, 64, 64) for seed in range(20, 26)]).root
    with pytest.raises(UserError, match="trained on other pairs"):
        run_training(other_dataset, directory)

    manifest = Dataset(dataset_copy).manifest
    dropped, leaked, *_ = list_pairs(dataset_copy, "train")
    manifest.decide([dropped.name], "drop")
    dropped.moire.unlink()
    assert run_training(dataset_copy, directory, steps=4).new_step_count == 3
    with manifest.edit() as rows:
        rows[leaked.name] = rows[leaked.name]._replace(split="test")
    monkeypatch.setattr(run, "split_unassigned_pairs", lambda directory: None)  # It would move the pair back.
    with pytest.raises(UserError, match="now in val or test"):
        run_training(dataset_copy, directory)


def test_leakage_is_tracked_through_fine_tuning(uhdm, dataset_copy, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "split_unassigned_pairs", lambda directory: None)  # It would move the pair back.
    name = list_pairs(dataset_copy, "train")[0].name
    with Dataset(dataset_copy).manifest.edit() as rows:
        rows[name] = rows[name]._replace(split="test")
    result = uhdm(*build_arguments(dataset_copy, tmp_path / "tuned", init=reference.checkpoint, steps=1))
    assert "was trained on the sources of 1 of the" in result.stderr
    assert "1 of the 4" in uhdm("eval", "--dataset", dataset_copy, "--checkpoint", tmp_path / "tuned/last.pt").stdout


def test_locked_metrics_file_does_not_end_the_run(uhdm, dataset, reference, tmp_path, monkeypatch):
    original = run_directory.write_text

    def write_unless_csv(path, *arguments, **options):
        if path.suffix == ".csv":
            raise PermissionError(errno.EACCES, "Access is denied", str(path))
        original(path, *arguments, **options)

    monkeypatch.setattr(run_directory, "write_text", write_unless_csv)
    assert "metrics.csv is locked" in uhdm(*build_arguments(dataset, tmp_path)).stderr
    assert have_equal_weights(tmp_path, reference.run_directory)


def test_out_of_memory_error_suggests_a_smaller_batch(dataset, tmp_path, monkeypatch):
    inject_before_call(monkeypatch, TrainStep, "train_batch", 1, lambda _: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="halve --batch"):
        run_training(dataset, tmp_path)


def test_step_compiles_as_one_graph_and_a_missing_compiler_is_reported(dataset, tmp_path, monkeypatch):
    def fail_compilation(graph, inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_compilation, fullgraph=True))
    with pytest.raises(UserError, match=r"no C\+\+ compiler.*omit --compile"):
        run_training(dataset, tmp_path, compile=True, loss="sobel")


@pytest.mark.parametrize("name", ["crop", "second_crop"])
def test_invalid_crop_size_error_names_the_option(dataset, tmp_path, name):
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} 70 is not a multiple of 32.*use 64"):
        run_training(dataset, tmp_path, schedule="plateau", second_stage=True, **{name: 70})


def test_corrupt_pair_is_reported_after_saving_the_checkpoint(dataset_copy, tmp_path):
    corrupt_path = list_pairs(dataset_copy, "test")[1].gt
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:500])
    with pytest.raises(UserError, match=corrupt_path.name):
        run_training(dataset_copy, tmp_path, steps=2)
    assert load_checkpoint(tmp_path / "last.pt").training["step"] == 2


def test_failed_vgg_download_suggests_the_weights_option(uhdm, dataset, tmp_path, monkeypatch):
    def fail_download(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(vgg, "HfFileSystem", fail_download)
    monkeypatch.setattr(vgg, "find_cached_weights", lambda blocks: None)
    assert "--vgg-weights" in uhdm(*build_arguments(dataset, tmp_path, loss="perceptual"), ok=False).stderr
    assert not (tmp_path / "last.pt").exists()


def test_seed_determines_the_initial_weights(dataset, tmp_path):
    def train_from_scratch(name, seed):
        run_training(dataset, tmp_path / name, init=None, model="esdnet-tiny", seed=seed, steps=1)
        return read_weights(tmp_path / name)

    weights = train_from_scratch("first", seed=0)
    assert torch.equal(train_from_scratch("repeat", seed=0), weights)
    assert (train_from_scratch("other", seed=1) - weights).abs().max() > 0.01


@pytest.mark.parametrize(("growth", "expected_precision"), [(16, "bf16"), (8, "fp32")])
def test_effective_precision_is_logged_and_stored(uhdm, dataset, tmp_path, monkeypatch, growth, expected_precision):
    monkeypatch.setattr(device, "has_native_bf16", lambda device: True)  # Any CPU can emulate bf16.
    save_checkpoint(tmp_path / "initial.pt", build_small_esdnet(encoder_growth=growth))
    changes = {"init": tmp_path / "initial.pt", "precision": "auto", "steps": 1, "validate_pairs": 1}
    assert f"{expected_precision} on cpu" in uhdm(*build_arguments(dataset, tmp_path / "run", **changes)).stderr
    assert read_resolved_settings(tmp_path / "run")["precision"] == expected_precision
