"""CUDA results must match CPU results. Skipped without a CUDA GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.models import make_reference_weights, make_test_image, randomize_weights
from tests.support.synthetic_datasets import add_moire, add_pairs, make_scene
from tests.support.training import inject_before_call, read_metrics, read_weights
from uhdm_tools import EvalSettings, SplitSettings, TrainSettings, evaluate, split_dataset, train_model
from uhdm_tools.core.errors import UserError
from uhdm_tools.metrics.lpips import build_alexnet_features
from uhdm_tools.metrics.psnr_ssim import compute_psnr, compute_ssim
from uhdm_tools.metrics.vgg import Vgg16
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import load_model
from uhdm_tools.models.engines.cuda import CudaEngine
from uhdm_tools.models.restorer import Restorer
from uhdm_tools.runtime.distributed import DistributedContext
from uhdm_tools.runtime.out_of_memory import InsufficientMemoryError
from uhdm_tools.training.losses import MultiScaleLoss, PerceptualLoss, SobelLoss
from uhdm_tools.training.step import GRAPH_WARMUP_STEPS, TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")

requires_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="requires a Hopper GPU"
)

BASE_SETTINGS = {"model": "esdnet-tiny", "loss": "l1", "crop": 64, "steps": 12, "learning_rate": 1e-3}
MEMORY_LIMIT_BYTES = 2**28


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("dataset")
    add_pairs(root, [make_scene(seed, 150 + seed, 130) for seed in range(15)])
    split_dataset(SplitSettings(dataset=root, test=3))
    return root


@pytest.fixture(autouse=True)
def enable_fast_paths(monkeypatch):
    monkeypatch.setenv("UHDM_CUDA_FAST_PATHS", "1")


@pytest.fixture
def limit_gpu_memory():
    torch.cuda.empty_cache()
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(MEMORY_LIMIT_BYTES / total_bytes)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def run_training(dataset, out, **changes):
    return train_model(TrainSettings(dataset=dataset, out=out, **BASE_SETTINGS | changes))


def flatten_weights(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("tile_size", [None, 64])
@pytest.mark.parametrize("model_name", ["esdnet", "esdnet-l", "esdnet-b", "mbcnn"])
def test_inference_matches_the_cpu(model_name, tile_size):
    model = randomize_weights(build_model(model_name))
    image = make_test_image(141, 203)
    expected = Restorer(model).predict(image)
    assert expected.std() > 0.01
    restorer = Restorer(model, "cuda", torch.float32, tile_size)
    np.testing.assert_allclose(restorer.predict(image), expected, atol=2e-4)
    np.testing.assert_allclose(restorer.restore(image, bits=16) / 65535, expected, atol=2e-4)
    for dtype in (torch.bfloat16, torch.float16):
        assert compute_psnr(Restorer(model, "cuda", dtype, tile_size).predict(image), expected) > 35


def test_tiled_inference_matches_untiled_at_16_megapixels(tmp_path):
    torch.save(make_reference_weights("esdnet"), tmp_path / "official.pth")
    model = load_model(tmp_path / "official.pth")
    image = make_test_image(3456, 4624)
    untiled = Restorer(model, "cuda").predict(image)
    tiled = Restorer(model, "cuda", torch.float32, 768).predict(image)
    assert untiled.std() > 0.01
    assert np.abs(untiled - tiled).max() < 1e-3


@requires_hopper
@pytest.mark.parametrize(("model_name", "height", "width"), [("esdnet", 3456, 4624), ("mbcnn", 1081, 1921)])
def test_fused_inference_is_as_accurate_as_eager(model_name, height, width):
    model = randomize_weights(build_model(model_name))
    image = make_test_image(height, width)
    expected = Restorer(model, "cuda").predict(image)
    restorer = Restorer(model, "cuda", torch.bfloat16)
    assert isinstance(restorer.select_engine(height, width), CudaEngine)
    fused = restorer.predict(image)
    eager = Restorer(model, "cuda", torch.bfloat16, 768).predict(image)
    assert compute_psnr(fused, expected) > compute_psnr(eager, expected) - 1
    assert np.abs(fused - expected).max() < 2 * np.abs(eager - expected).max()


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("model_name", ["esdnet", "mbcnn-light"])
def test_graph_replay_returns_the_result_for_each_image(model_name, thread_count):
    model = randomize_weights(build_model(model_name))
    sizes = [(300, 200)] * 8 + [(200, 300)] * 8 + [(300, 200)]
    images = [make_scene(seed, *size) for seed, size in enumerate(sizes)]
    restorer = Restorer(model, "cuda", torch.bfloat16)
    with ThreadPoolExecutor(thread_count) as executor:
        outputs = list(executor.map(restorer.restore, images))
    for image, output in zip(images, outputs, strict=True):
        np.testing.assert_array_equal(output, Restorer(model, "cuda", torch.bfloat16).restore(image))


def test_overflow_is_reported():
    model = randomize_weights(build_model("esdnet"))
    next(model.parameters()).mul_(1e6)
    with pytest.raises(UserError, match="overflowed in fp16"):
        Restorer(model, "cuda", torch.float16).restore(make_test_image(64, 64))


@pytest.mark.parametrize("protocol", ["uhdm", "fhdmi", "tip2018", "lcdmoire"])
def test_metrics_match_the_cpu(protocol):
    ground_truth = make_scene(0, 301, 1100)
    moire = add_moire(ground_truth)
    for output in (moire, moire / np.float32(200) - np.float32(0.1)):
        for metric in (compute_psnr, compute_ssim):
            expected = metric(output, ground_truth, protocol)
            assert metric(output, ground_truth, protocol, torch.device("cuda")) == pytest.approx(expected, abs=1e-5)


@pytest.mark.usefixtures("limit_gpu_memory")
def test_out_of_memory_errors_are_translated(dataset, tmp_path):
    with pytest.raises(InsufficientMemoryError, match="3000 x 2000"):
        Restorer(build_model("esdnet"), "cuda").restore(make_test_image(2000, 3000))
    with pytest.raises(InsufficientMemoryError, match="halve --batch"):
        run_training(dataset, tmp_path, model="esdnet", crop=128, batch=64)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@pytest.mark.parametrize("model_name", ["esdnet", "mbcnn-light"])
def test_training_steps_match_the_cpu(model_name, accumulation_steps):
    """The crops and the learning rate change at each step, and the crop size midway, as in MBCNN's second stage."""
    scenes = [make_scene(seed, 96, 96) for seed in range(20)]
    pairs = torch.from_numpy(np.array([(add_moire(scene), scene) for scene in scenes]))
    batches = [
        crops[:, :, :crop_size, :crop_size].contiguous()
        for crops, crop_size in zip(pairs.split(2), [64] * 5 + [96] * 5, strict=True)
    ]

    def run_steps(device_type, dtype):
        """Return the loss of each step, and the total update of the weights."""
        torch.manual_seed(0)
        model = build_model(model_name)
        loss = MultiScaleLoss(PerceptualLoss(Vgg16(1)) if model_name == "esdnet" else SobelLoss())
        initial_weights = flatten_weights(model)
        distributed = DistributedContext(torch.device(device_type))
        train_step = TrainStep(model, loss, distributed, dtype, accumulation_steps=accumulation_steps)
        losses = [train_step.train_batch(crops, 2e-5 * step) for step, crops in enumerate(batches, 1)]
        return list(map(float, losses)), flatten_weights(model) - initial_weights

    expected_losses, expected_update = run_steps("cpu", torch.float32)
    for dtype, tolerance in ((torch.float32, 0.1), (torch.bfloat16, 0.3)):
        losses, update = run_steps("cuda", dtype)
        np.testing.assert_allclose(losses, expected_losses, rtol=tolerance / 10)
        assert (update - expected_update).norm() < tolerance * expected_update.norm()


def test_replayed_step_with_a_non_finite_loss_changes_nothing():
    model = build_model("esdnet-tiny")
    loss = MultiScaleLoss(SobelLoss())
    train_step = TrainStep(model, loss, DistributedContext(torch.device("cuda")), torch.bfloat16)
    crops = torch.randint(256, (2, 2, 64, 64, 3), dtype=torch.uint8)
    step_count = GRAPH_WARMUP_STEPS + 2
    for _ in range(step_count):
        train_step.train_batch(crops, 1e-3)
    expected_weights = flatten_weights(model)
    loss.extra.kernels.fill_(torch.nan)
    assert np.isnan(float(train_step.train_batch(crops, 1e-3)))
    assert flatten_weights(model).equal(expected_weights)
    assert {state["step"].item() for state in train_step.optimizer.state.values()} == {step_count}
    loss.extra.kernels.fill_(0)
    assert np.isfinite(float(train_step.train_batch(crops, 1e-3)))
    assert not flatten_weights(model).equal(expected_weights)


def test_python_code_of_a_users_network_runs_at_every_step():
    class CountingNetwork(torch.nn.Conv2d):
        call_count = 0

        def forward(self, image):
            self.call_count += 1
            return [super().forward(image)]

    model = CountingNetwork(3, 3, 1)
    train_step = TrainStep(model, MultiScaleLoss(), DistributedContext(torch.device("cuda")), torch.bfloat16)
    for _ in range(GRAPH_WARMUP_STEPS + 3):
        train_step.train_batch(torch.randint(256, (2, 2, 16, 16, 3), dtype=torch.uint8), 1e-3)
    assert model.call_count == GRAPH_WARMUP_STEPS + 3


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_training_reduces_the_loss_and_scores_match_the_cpu(dataset, tmp_path, precision):
    summary = run_training(dataset, tmp_path / "run", steps=120, precision=precision, validate_every=2)
    history = read_metrics(summary.run_directory)
    assert float(history[-1]["loss"]) < 0.6 * float(history[0]["loss"])

    alexnet_path = tmp_path / "alexnet.pth"
    torch.save(build_alexnet_features().state_dict(prefix="features."), alexnet_path)
    settings = {"dataset": dataset, "checkpoint": summary.checkpoint, "alexnet_weights": alexnet_path}
    cpu_rows, cuda_rows = (evaluate(EvalSettings(**settings, device=device)).rows for device in ("cpu", "cuda"))
    for cpu_row, cuda_row in zip(cpu_rows, cuda_rows, strict=True):
        assert cuda_row.scores["output"].keys() == {"psnr", "ssim", "lpips"}
        assert cuda_row.scores["output"] == pytest.approx(cpu_row.scores["output"], rel=1e-4)


@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_run_resumes_across_devices(dataset, tmp_path, first_device, second_device):
    options = {"precision": "fp32", "learning_rate": 1e-4}
    run_training(dataset, tmp_path / "reference", device="cpu", **options)
    expected_weights = read_weights(tmp_path / "reference")
    run_training(dataset, tmp_path / "run", device=first_device, steps=7, **options)
    remaining_distance = (read_weights(tmp_path / "run") - expected_weights).norm()
    assert run_training(dataset, tmp_path / "run", device=second_device, **options).new_step_count == 5
    assert (read_weights(tmp_path / "run") - expected_weights).norm() < 0.1 * remaining_distance


def test_diverged_weights_never_replace_a_valid_checkpoint(dataset, tmp_path, monkeypatch):
    def corrupt_weights(train_step):
        next(train_step.objective.parameters()).data.fill_(torch.nan)

    inject_before_call(monkeypatch, TrainStep, "train_batch", 9, corrupt_weights)
    with pytest.raises(UserError, match="diverged"):
        run_training(dataset, tmp_path, steps=40, checkpoint_seconds=0)
    assert read_weights(tmp_path).isfinite().all()
