"""The result of `uhdm benchmark`, and its tables."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uhdm_tools.core.csv_table import escape_formula, format_lines
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_text_table
from uhdm_tools.evaluation.cost import Cost
from uhdm_tools.evaluation.csv_export import BYTE_ORDER_MARK
from uhdm_tools.evaluation.markup import Cell, Table
from uhdm_tools.evaluation.published import CITATION, PublishedResult, explain_mismatch, has_published_layout
from uhdm_tools.evaluation.settings import INPUT_ROLE
from uhdm_tools.evaluation.summary import METRIC_LABELS, EvalSummary, format_score, get_direction

_UNKNOWN = "–"


class CostColumn(NamedTuple):
    label: str
    unit: float
    """The displayed unit, in the unit of the field."""
    decimal_count: int


COST_COLUMNS = {
    "parameters": CostColumn("Parameters (M)", 1e6, 3),
    "macs": CostColumn("MACs (G)", 1e9, 1),
    "latency_seconds": CostColumn("Latency (ms)", 1e-3, 1),
    "peak_bytes": CostColumn("Peak memory (MB)", 1e6, 0),
}
"""By field of `Cost`."""


def get_display_name(role: str) -> str:
    return "Input" if role == INPUT_ROLE else role


@dataclass
class BenchmarkSummary(Summary):
    """The result of `run_benchmark`.

    Attributes:
        scores: Its roles are `input` and the names of the methods.
        costs: By name, for the methods that are networks.
        cost_size: The width and height of the image on which the costs were measured.
        hardware: The device on which they were measured.
        cost_failures: The cause, by name, for each network that has only a parameter count.
        published: Empty unless the test set and the protocol are the published ones.
    """

    out: Path
    scores: EvalSummary
    cost_size: tuple[int, int]
    hardware: str
    precision: str
    costs: dict[str, Cost] = field(default_factory=dict)
    cost_failures: dict[str, str] = field(default_factory=dict)
    published: list[PublishedResult] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return int(bool(self.scores.failed or self.cost_failures))

    def describe(self) -> str:
        lines = []
        for table in self.make_tables():
            rows = [[cell.text for cell in row] for row in table.list_rows()]
            lines += [f"{table.title}. {table.caption}", "", *format_text_table([table.header, *rows]), ""]
        return "\n".join(
            [*lines, *self.list_notes(), f"Wrote {', '.join(path.name for path in self.files)} to {self.out}."]
        )

    def as_json(self) -> dict[str, Any]:
        """Return the result of `--json`, whose keys are listed in docs/evaluation.md."""
        scores, cameras = self.scores, self.scores.group_by("camera")
        methods = {
            role: {
                "description": scores.methods.get(role),
                "scores": _serialize_scores(scores, role),
                "by_camera": {camera: _serialize_scores(group, role) for camera, group in cameras.items()},
                "minus_first": scores.serialize_differences(role, scores.roles[1]),
                "approximate": role in scores.approximate_roles,
                "cost": self.costs[role]._asdict() if role in self.costs else None,
            }
            for role in scores.roles
        }
        return {
            **scores.serialize_conditions(),
            "pairs": len(scores.rows),
            "methods": methods,
            "published": [result._asdict() for result in self.published],
            "cost_size": self.cost_size,
            "cost_failures": self.cost_failures,
            "hardware": self.hardware,
            "precision": self.precision,
            "files": list(map(str, self.files)),
        }

    def list_notes(self) -> list[str]:
        """Return the sentences that say what each method is, and that qualify the tables."""
        notes = [f"{name}: {description}." for name, description in self.scores.methods.items()]
        notes += self.scores.list_caveats()
        notes += [f"The cost of {name} was not measured. {cause}" for name, cause in self.cost_failures.items()]
        if not self.published and not self.scores.not_comparable and has_published_layout(self.scores):
            notes.append(f"Published scores are omitted: {explain_mismatch(self.scores)}.")
        return notes

    def make_tables(self) -> list[Table]:
        """Return the overall table and, where they apply, the per-camera table and the paired differences."""
        tables = [self._make_overall_table()]
        if cameras := self.scores.group_by("camera"):
            tables.append(self._make_camera_table(cameras))
        if len(self.scores.methods) > 1:
            tables.append(self._make_difference_table())
        return tables

    def format_csv(self) -> str:
        """Return the overall, published and per-camera rows, with unscaled numbers. `camera` is empty overall."""
        metrics = self._list_metrics()
        score_names = [f"{metric}{suffix}" for metric in metrics for suffix in ("", "_low", "_high")]
        conditions = {
            "test_digest": self.scores.test_digest,
            "protocol": self.scores.protocol,
            "not_comparable": "; ".join(self.scores.not_comparable),
        }
        records: list[dict[str, Any]] = []
        for camera, group in {"": self.scores, **self.scores.group_by("camera")}.items():
            for role in group.roles:
                record = {"method": get_display_name(role), "source": "measured", "camera": camera}
                cost = self.costs.get(role, Cost())._asdict()
                scores = _flatten_scores(group, role)
                is_approximate = "yes" if role in self.scores.approximate_roles else ""
                records.append(
                    record | {"pairs": len(group.rows), "approximate": is_approximate} | scores | cost | conditions
                )
        for name, scores, parameters in self.published:
            records.append({"method": name, "source": f"published: {CITATION}", "parameters": parameters} | scores)
        header = ["method", "source", "camera", "pairs", *score_names, *COST_COLUMNS, "approximate", *conditions]
        rows = [[_format_csv_cell(record.get(name)) for name in header] for record in records]
        return BYTE_ORDER_MARK + "".join(format_lines([header, *rows]))

    def _list_metrics(self) -> list[str]:
        """An unavailable metric keeps its column, so that a table's layout does not depend on a download."""
        return [*self.scores.metrics, *self.scores.missing]

    def _make_overall_table(self) -> Table:
        metrics = self._list_metrics()
        measured_rows = [
            [
                Cell(get_display_name(role)),
                *_make_score_cells(self.scores, role, metrics),
                *_make_cost_cells(self.costs.get(role, Cost())),
            ]
            for role in self.scores.roles
        ]
        published_rows = [
            [Cell(f"{name} (published)")]
            + [Cell(format_score(scores[metric], metric) if metric in scores else _UNKNOWN) for metric in metrics]
            + _make_cost_cells(Cost(parameters))
            for name, scores, parameters in self.published
        ]
        header = ["Method", *map(_get_metric_header, metrics), *(column.label for column in COST_COLUMNS.values())]
        sections = [measured_rows, published_rows] if published_rows else [measured_rows]
        return Table("Quality and cost", self._make_overall_caption(), header, sections)

    def _make_overall_caption(self) -> str:
        scores = self.scores
        sentences = [scores.describe_conditions(scores.dataset.resolve().name)]
        if self.costs:
            width, height = self.cost_size
            sentences.append(f"Costs are for one {width} x {height} image in {self.precision} on {self.hardware}.")
        if tiled_names := [name for name, cost in self.costs.items() if cost.is_tiled]:
            sentences.append(f"Latency and memory in overlapping tiles: {', '.join(tiled_names)}.")
        if scores.approximate_roles:
            sentences.append(f"Approximate scores, from overlapping tiles: {', '.join(scores.approximate_roles)}.")
        sentences += [f"{METRIC_LABELS[metric]} was unavailable." for metric in scores.missing]
        if self.published:
            sentences.append(f"Rows marked published are from {CITATION}, and were not measured here.")
        if scores.not_comparable:
            sentences.append(f"Not comparable with published scores: {'; '.join(scores.not_comparable)}.")
        return " ".join(sentences)

    def _make_camera_table(self, cameras: dict[str, EvalSummary]) -> Table:
        metrics = self._list_metrics()
        sections = [
            [
                [
                    Cell(camera),
                    Cell(get_display_name(role)),
                    Cell(str(len(group.rows))),
                    *_make_score_cells(group, role, metrics),
                ]
                for role in group.roles
            ]
            for camera, group in cameras.items()
        ]
        header = ["Camera", "Method", "Pairs", *map(_get_metric_header, metrics)]
        return Table("Quality per camera", "The same pairs, by camera.", header, sections, label_count=2)

    def _make_difference_table(self) -> Table:
        scores = self.scores
        first_name, *other_names = scores.methods
        rows = [
            [
                Cell(name),
                *(Cell(scores.format_mean(name, metric, first_name).replace("-", "−")) for metric in scores.metrics),
            ]
            for name in other_names
        ]
        caption = f"Each method minus {first_name}, pair by pair. An interval that excludes zero is significant at 5%."
        return Table("Paired differences", caption, ["Method", *map(_get_metric_header, scores.metrics)], [rows])


def _get_metric_header(metric: str) -> str:
    return f"{METRIC_LABELS[metric]} {'↑' if get_direction(metric) > 0 else '↓'}"


def _make_score_cells(scores: EvalSummary, role: str, metrics: list[str]) -> list[Cell]:
    """Return the role's mean for each of `metrics`, in bold if no role's is better."""
    cells = []
    for metric in metrics:
        if metric not in scores.metrics:
            cells.append(Cell(_UNKNOWN))
            continue
        means = {other: get_direction(metric) * scores.compute_mean(other, metric).mean for other in scores.roles}
        cells.append(Cell(scores.format_mean(role, metric), is_bold=means[role] == max(means.values())))
    return cells


def _make_cost_cells(cost: Cost) -> list[Cell]:
    cells = []
    for name, (_, unit, decimal_count) in COST_COLUMNS.items():
        value = getattr(cost, name)
        if value is None:
            cells.append(Cell(_UNKNOWN))
            continue
        # A small value gets two significant digits instead of being rounded to zero.
        is_small = 0 < value / unit < 10 ** (1 - decimal_count)
        text = np.format_float_positional(value / unit, 2, fractional=False, trim="-") if is_small else ""
        cells.append(Cell(text or f"{value / unit:,.{decimal_count}f}"))
    return cells


def _serialize_scores(scores: EvalSummary, role: str) -> dict[str, Any]:
    estimates = {metric: scores.compute_mean(role, metric) for metric in scores.metrics}
    return {metric: {"mean": estimate.mean, "interval": estimate.interval} for metric, estimate in estimates.items()}


def _flatten_scores(scores: EvalSummary, role: str) -> dict[str, float]:
    cells = {}
    for metric in scores.metrics:
        estimate = scores.compute_mean(role, metric)
        cells[metric] = estimate.mean
        if estimate.interval:
            cells[f"{metric}_low"], cells[f"{metric}_high"] = estimate.interval
    return cells


def _format_csv_cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:.6f}"
    return escape_formula(value) if isinstance(value, str) else "" if value is None else str(value)
