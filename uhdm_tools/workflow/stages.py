"""The table of stages. The command line, recipes, the reference and the package's exports are generated from it."""

from importlib import import_module
from typing import Any, NamedTuple

from uhdm_tools.core.settings import Settings
from uhdm_tools.core.summary import Summary


class Stage(NamedTuple):
    """A command. `function` and `settings` are dotted_name names relative to the package, imported on first use."""

    function: str
    settings: str
    help: str
    has_json_output: bool = False

    def load_settings_class(self) -> type:
        return _import_attribute(self.settings)

    def run(self, settings: Settings) -> Summary:
        return _import_attribute(self.function)(settings)


def _import_attribute(dotted_name: str) -> Any:
    module, _, name = dotted_name.rpartition(".")
    return getattr(import_module(f"uhdm_tools.{module}"), name)


GROUPS = {"export": "Export the dataset or a model for other tools."}

STAGES = {
    "demo": Stage(
        "workflow.demo.run.run_demo",
        "workflow.demo.settings.DemoSettings",
        "Run the whole pipeline on simulated photos, with no download.",
    ),
    "documents": Stage(
        "documents.run.make_documents",
        "documents.settings.DocumentSettings",
        "Generate document sources at 3000 dpi.",
    ),
    "show": Stage(
        "capture.show.run.show_sources",
        "capture.show.settings.ShowSettings",
        "Display the sources full screen, to be photographed.",
    ),
    "simulate": Stage(
        "capture.simulate.run.simulate_photos",
        "capture.simulate.settings.SimulateSettings",
        "Simulate phone photos of a screen, with their true geometry.",
    ),
    "align": Stage(
        "align.run.align_photos",
        "align.settings.AlignSettings",
        "Retrieve each photo's source, register it, and check and write the pair.",
        has_json_output=True,
    ),
    "status": Stage(
        "auditing.status.dataset_status",
        "auditing.settings.StatusSettings",
        "Count the pairs and suggest the next command.",
        has_json_output=True,
    ),
    "review": Stage(
        "review.run.review_pairs",
        "review.settings.ReviewSettings",
        "Keep or drop the flagged pairs.",
    ),
    "history": Stage(
        "editing.history.show_history",
        "editing.settings.HistorySettings",
        "List the changes to a dataset, or undo one.",
        has_json_output=True,
    ),
    "split": Stage(
        "splitting.run.split_dataset",
        "splitting.settings.SplitSettings",
        "Assign kept pairs to train, val and test.",
        has_json_output=True,
    ),
    "models": Stage(
        "inference.model_list.list_models",
        "inference.model_list_settings.ModelsSettings",
        "List the networks that can be trained.",
        has_json_output=True,
    ),
    "train": Stage(
        "training.run.train_model",
        "training.settings.TrainSettings",
        "Train and validate a network.",
        has_json_output=True,
    ),
    "eval": Stage(
        "evaluation.run.evaluate",
        "evaluation.settings.EvalSettings",
        "Evaluate a model, a directory of outputs, or the unprocessed input.",
        has_json_output=True,
    ),
    "benchmark": Stage(
        "evaluation.benchmark.run_benchmark",
        "evaluation.settings.BenchmarkSettings",
        "Compare methods in tables and figures for a paper.",
        has_json_output=True,
    ),
    "restore": Stage(
        "inference.restore.restore_photos",
        "inference.settings.RestoreSettings",
        "Remove moiré from photos.",
    ),
    "import": Stage(
        "importing.run.import_dataset",
        "importing.settings.ImportSettings",
        "Import a published dataset, measure its misalignment, and realign it.",
        has_json_output=True,
    ),
    "remove": Stage(
        "editing.remove.remove_pairs",
        "editing.settings.RemoveSettings",
        "Erase pairs and everything derived from them, permanently.",
    ),
    "verify": Stage(
        "auditing.verify.verify_dataset",
        "auditing.settings.VerifySettings",
        "Find missing, damaged and mismatched files, and leakage.",
        has_json_output=True,
    ),
    "merge": Stage(
        "merging.run.merge_datasets",
        "merging.settings.MergeSettings",
        "Add another dataset's pairs, decisions and split.",
    ),
    "report": Stage(
        "publishing.report.write_report",
        "publishing.settings.ReportSettings",
        "Write a PDF datasheet and a dataset card.",
    ),
    "export uhdm": Stage(
        "publishing.export_uhdm.export_uhdm",
        "publishing.settings.UhdmExportSettings",
        "Write the dataset in the official UHDM layout.",
    ),
    "export huggingface": Stage(
        "publishing.export_huggingface.export_huggingface",
        "publishing.settings.HuggingFaceExportSettings",
        "Write the dataset for datasets.load_dataset.",
    ),
    "export paired": Stage(
        "publishing.export_paired.export_paired",
        "publishing.settings.PairedExportSettings",
        "Write the dataset as lq/ and gt/ directories for BasicSR.",
    ),
    "export onnx": Stage(
        "inference.model_export.export_onnx",
        "inference.settings.OnnxSettings",
        "Write a model as ONNX, verified against torch.",
    ),
    "export weights": Stage(
        "inference.model_export.export_weights",
        "inference.settings.WeightsSettings",
        "Write an ESDNet in the official checkpoint format.",
    ),
    "run": Stage(
        "workflow.recipe.run_recipe",
        "workflow.recipe.RecipeSettings",
        "Run several stages from one TOML recipe.",
    ),
}
