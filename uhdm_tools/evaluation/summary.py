"""The result of `uhdm eval`: each pair's scores, their means, and their text and JSON forms."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from uhdm_tools.core.protocols import BenchmarkProtocol
from uhdm_tools.core.summary import Summary
from uhdm_tools.core.text import format_count, format_text_table
from uhdm_tools.evaluation.confidence_interval import MeanEstimate, estimate_mean
from uhdm_tools.evaluation.settings import INPUT_ROLE
from uhdm_tools.loading.pairs import PairFiles
from uhdm_tools.metrics.psnr_ssim import describe_protocol
from uhdm_tools.models.restorer import APPROXIMATE_NOTE

GROUP_COLUMNS = ("camera", "screen", "content")
PAIR_COLUMNS = ("pair", "moire", *GROUP_COLUMNS)
OUTPUT_ROLE = "output"
METRIC_LABELS = {
    "psnr": "PSNR (dB)",
    "psnr-tone": "Tone-fitted PSNR (dB)",
    "ssim": "SSIM",
    "lpips": "LPIPS (AlexNet)",
    "lpips-vgg": "LPIPS (VGG)",
}


class PairScores(NamedTuple):
    pair: PairFiles
    scores: dict[str, dict[str, float]]
    """By role, then by metric."""


def get_pair_cells(pair: PairFiles) -> list[str]:
    """Return the pair's value for each of `PAIR_COLUMNS`."""
    return [pair.name, pair.moire.name, pair.camera, pair.screen, pair.content]


@dataclass
class EvalSummary(Summary):
    """The result of `evaluate`.

    The roles are `input` (the unprocessed photo), `output` (the evaluated method), and `against`, `against2` and so on
    (its baselines). In a benchmark, they are `input` and the names of the methods.

    Attributes:
        test_digest: Identifies the content of the split's pairs.
        methods: A description of each role but `input`.
        scored_sizes: The width and height of each scored region, by pair name.
        approximate_roles: The roles that restored any image in overlapping tiles.
        missing: The cause for each metric that was unavailable.
        failed: The cause for each pair that was skipped, by pair name.
        not_comparable: The reasons why the scores are not comparable with published ones.
    """

    dataset: Path
    split: str
    protocol: BenchmarkProtocol
    csv: Path | None = None
    test_digest: str = ""
    methods: dict[str, str] = field(default_factory=dict)
    rows: list[PairScores] = field(default_factory=list)
    scored_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    approximate_roles: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    not_comparable: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return int(bool(self.failed))

    @property
    def roles(self) -> list[str]:
        return [INPUT_ROLE, *self.methods]

    @property
    def metrics(self) -> list[str]:
        return list(self.rows[0].scores[INPUT_ROLE])

    @property
    def baselines(self) -> list[str]:
        """The roles that `output` is compared with."""
        return [role for role in self.roles if role != OUTPUT_ROLE] if self.methods else []

    def compute_mean(self, role: str, metric: str, *, minus: str | None = None) -> MeanEstimate:
        """Return the role's mean score, or its mean paired difference from the role `minus`."""
        return estimate_mean(self._list_scores(role, metric, minus), [row.pair.source for row in self.rows])

    def format_mean(self, role: str, metric: str, minus: str | None = None) -> str:
        """Return `compute_mean` as text, with the half-width of its confidence interval."""
        mean, margin = self.compute_mean(role, metric, minus=minus)
        text = format_score(mean, metric, sign="+" if minus else "")
        return text if margin is None else f"{text} ± {format_score(margin, metric)}"

    def count_improved_pairs(self, metric: str, baseline: str, role: str = OUTPUT_ROLE) -> int:
        """Return the number of pairs on which `role` is better than `baseline`."""
        return sum(get_direction(metric) * difference > 0 for difference in self._list_scores(role, metric, baseline))

    def group_by(self, column: str) -> dict[str, "EvalSummary"]:
        """Return a summary for each value of one of `GROUP_COLUMNS`, or {} if no pair has a value."""
        rows_by_value = defaultdict(list)
        for row in self.rows:
            rows_by_value[getattr(row.pair, column)].append(row)
        if not any(rows_by_value):
            return {}
        return {
            value or "unknown": EvalSummary(
                self.dataset, self.split, self.protocol, methods=self.methods, rows=rows_by_value[value]
            )
            for value in sorted(rows_by_value)
        }

    def as_json(self) -> dict[str, Any]:
        """Return the result of `--json`, whose keys are listed in docs/evaluation.md."""
        return {
            **self.serialize_conditions(),
            "methods": self.methods,
            **self._serialize_means(),
            "output_minus": {
                baseline: self.serialize_differences(OUTPUT_ROLE, baseline) for baseline in self.baselines
            },
            "by": {
                column: {value: group._serialize_means() for value, group in self.group_by(column).items()}
                for column in GROUP_COLUMNS
            },
            "per_pair": [
                dict(zip(PAIR_COLUMNS, get_pair_cells(pair), strict=True)) | scores for pair, scores in self.rows
            ],
        }

    def serialize_conditions(self) -> dict[str, Any]:
        """Return the JSON keys that say what was scored, and how."""
        return {
            "dataset": str(self.dataset),
            "split": self.split,
            "test_digest": self.test_digest,
            "protocol": self.protocol,
            "protocol_description": describe_protocol(self.protocol),
            "approximate": bool(self.approximate_roles),
            "not_comparable": self.not_comparable,
            "missing": self.missing,
            "failed": self.failed,
        }

    def serialize_differences(self, role: str, baseline: str) -> dict[str, Any]:
        """Return the JSON form of each metric's paired difference."""
        differences = {}
        for metric in self.metrics:
            estimate = self.compute_mean(role, metric, minus=baseline)
            improved_count = self.count_improved_pairs(metric, baseline, role)
            differences[metric] = {"mean": estimate.mean, "interval": estimate.interval, "wins": improved_count}
        return differences

    def describe_conditions(self, dataset_name: str) -> str:
        """Return one sentence that says what was scored, and how."""
        definition = f" ({describe_protocol(self.protocol)})" if "ssim" in self.metrics else ""
        return (
            f"{format_count(len(self.rows), f'{self.split} pair')} of {dataset_name} (digest {self.test_digest}), "
            f"by the {self.protocol} protocol{definition}; ± is a 95% confidence interval."
        )

    def list_caveats(self) -> list[str]:
        """Return the sentences that qualify the scores."""
        return [
            *(f"Not comparable with published scores: {reason}." for reason in self.not_comparable),
            *(f"{role}: {APPROXIMATE_NOTE}" for role in self.approximate_roles),
            *(f"{METRIC_LABELS[metric]} is unavailable. {cause}" for metric, cause in self.missing.items()),
            *(f"Skipped {name}. {cause}" for name, cause in self.failed.items()),
        ]

    def describe(self) -> str:
        lines = [
            self.describe_conditions(str(self.dataset)),
            *(f"{role}: {description}" for role, description in self.methods.items()),
            "",
            *format_text_table(self._make_overall_table()),
        ]
        for column in GROUP_COLUMNS:
            if len(groups := self.group_by(column)) > 1:
                lines += ["", *format_text_table(self._make_group_table(column, groups))]
        lines += ["", *self.list_caveats()]
        lines.append(f"Per-pair scores are in {self.csv}." if self.csv else "For per-pair scores, add --csv FILE.")
        if not self.methods:
            lines.append("To score a model, add --checkpoint FILE.")
        return "\n".join(lines)

    def _list_scores(self, role: str, metric: str, minus: str | None) -> list[float]:
        return [row.scores[role][metric] - (row.scores[minus][metric] if minus else 0) for row in self.rows]

    def _serialize_means(self) -> dict[str, Any]:
        means, intervals = {}, {}
        for role in self.roles:
            estimates = {metric: self.compute_mean(role, metric) for metric in self.metrics}
            means[role] = {metric: estimate.mean for metric, estimate in estimates.items()}
            intervals[role] = {metric: estimate.interval for metric, estimate in estimates.items()}
        return {"pairs": len(self.rows), **means, "intervals": intervals}

    def _make_overall_table(self) -> list[list[str]]:
        table = [["", *(METRIC_LABELS[metric] for metric in self.metrics)]]
        for role in self.roles:
            table.append([role, *(self.format_mean(role, metric) for metric in self.metrics)])
        for baseline in self.baselines:
            differences = (self.format_mean(OUTPUT_ROLE, metric, baseline) for metric in self.metrics)
            counts = (f"{self.count_improved_pairs(metric, baseline)} of {len(self.rows)}" for metric in self.metrics)
            table += [[f"output - {baseline}", *differences], ["  improved pairs", *counts]]
        return table

    def _make_group_table(self, column: str, groups: dict[str, "EvalSummary"]) -> list[list[str]]:
        labels = (METRIC_LABELS[metric] for metric in self.metrics)
        table = [[f"{column} ({' / '.join(self.roles)})", "pairs", *labels]]
        for value, group in groups.items():
            cells = [value, str(len(group.rows))]
            for metric in self.metrics:
                means = (group.compute_mean(role, metric).mean for role in self.roles)
                cells.append(" / ".join(format_score(mean, metric) for mean in means))
            table.append(cells)
        return table


def get_direction(metric: str) -> int:
    """Return 1 if a higher score is better, and -1 if a lower one is."""
    return -1 if metric.startswith("lpips") else 1


def format_score(score: float, metric: str, sign: str = "") -> str:
    """Return `score` with as many decimals as the UHDM paper prints."""
    decimal_count = 3 if metric.startswith("psnr") else 4
    return f"{score:{sign}.{decimal_count}f}"
