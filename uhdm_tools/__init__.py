"""Make pixel-aligned demoiréing datasets, and train on them.

Each stage is one function that takes one settings dataclass. Names are imported on first use, so that the command line
starts quickly and the dataset stages never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from uhdm_tools.core.version import VERSION
from uhdm_tools.workflow.stages import STAGES

if TYPE_CHECKING:
    from uhdm_tools.align.run import align_photos as align_photos
    from uhdm_tools.align.settings import AlignSettings as AlignSettings
    from uhdm_tools.auditing.settings import StatusSettings as StatusSettings
    from uhdm_tools.auditing.settings import VerifySettings as VerifySettings
    from uhdm_tools.auditing.status import dataset_status as dataset_status
    from uhdm_tools.auditing.verify import verify_dataset as verify_dataset
    from uhdm_tools.capture.show.run import show_sources as show_sources
    from uhdm_tools.capture.show.settings import ShowSettings as ShowSettings
    from uhdm_tools.capture.simulate.run import simulate_photos as simulate_photos
    from uhdm_tools.capture.simulate.settings import SimulateSettings as SimulateSettings
    from uhdm_tools.core.errors import UserError as UserError
    from uhdm_tools.dataset.directory import Dataset as Dataset
    from uhdm_tools.dataset.geometry_record import load_geometry as load_geometry
    from uhdm_tools.dataset.manifest import Row as Row
    from uhdm_tools.documents.run import make_documents as make_documents
    from uhdm_tools.documents.settings import DocumentSettings as DocumentSettings
    from uhdm_tools.editing.history import show_history as show_history
    from uhdm_tools.editing.remove import remove_pairs as remove_pairs
    from uhdm_tools.editing.settings import HistorySettings as HistorySettings
    from uhdm_tools.editing.settings import RemoveSettings as RemoveSettings
    from uhdm_tools.evaluation.benchmark import run_benchmark as run_benchmark
    from uhdm_tools.evaluation.run import evaluate as evaluate
    from uhdm_tools.evaluation.settings import BenchmarkSettings as BenchmarkSettings
    from uhdm_tools.evaluation.settings import EvalSettings as EvalSettings
    from uhdm_tools.geometry.mapping import Geometry as Geometry
    from uhdm_tools.importing.run import import_dataset as import_dataset
    from uhdm_tools.importing.settings import ImportSettings as ImportSettings
    from uhdm_tools.inference.model_export import export_onnx as export_onnx
    from uhdm_tools.inference.model_export import export_weights as export_weights
    from uhdm_tools.inference.model_list import list_models as list_models
    from uhdm_tools.inference.model_list_settings import ModelsSettings as ModelsSettings
    from uhdm_tools.inference.restore import restore_photos as restore_photos
    from uhdm_tools.inference.settings import OnnxSettings as OnnxSettings
    from uhdm_tools.inference.settings import RestoreSettings as RestoreSettings
    from uhdm_tools.inference.settings import WeightsSettings as WeightsSettings
    from uhdm_tools.loading.pair_dataset import PairDataset as PairDataset
    from uhdm_tools.merging.run import merge_datasets as merge_datasets
    from uhdm_tools.merging.settings import MergeSettings as MergeSettings
    from uhdm_tools.publishing.export_huggingface import export_huggingface as export_huggingface
    from uhdm_tools.publishing.export_paired import export_paired as export_paired
    from uhdm_tools.publishing.export_uhdm import export_uhdm as export_uhdm
    from uhdm_tools.publishing.report import write_report as write_report
    from uhdm_tools.publishing.settings import HuggingFaceExportSettings as HuggingFaceExportSettings
    from uhdm_tools.publishing.settings import PairedExportSettings as PairedExportSettings
    from uhdm_tools.publishing.settings import ReportSettings as ReportSettings
    from uhdm_tools.publishing.settings import UhdmExportSettings as UhdmExportSettings
    from uhdm_tools.review.run import review_pairs as review_pairs
    from uhdm_tools.review.settings import ReviewSettings as ReviewSettings
    from uhdm_tools.splitting.run import split_dataset as split_dataset
    from uhdm_tools.splitting.settings import SplitSettings as SplitSettings
    from uhdm_tools.training.run import train_model as train_model
    from uhdm_tools.training.settings import TrainSettings as TrainSettings
    from uhdm_tools.workflow.demo.run import run_demo as run_demo
    from uhdm_tools.workflow.demo.settings import DemoSettings as DemoSettings
    from uhdm_tools.workflow.recipe import RecipeSettings as RecipeSettings
    from uhdm_tools.workflow.recipe import run_recipe as run_recipe

__version__ = VERSION

_PUBLIC_NAMES = (
    "core.errors.UserError",
    "dataset.directory.Dataset",
    "dataset.manifest.Row",
    "geometry.mapping.Geometry",
    "dataset.geometry_record.load_geometry",
    "loading.pair_dataset.PairDataset",
    *(name for stage in STAGES.values() for name in (stage.function, stage.settings)),
)
_MODULE_BY_NAME = {name: module for module, _, name in (dotted.rpartition(".") for dotted in _PUBLIC_NAMES)}

__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
