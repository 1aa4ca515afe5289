"""`uhdm review`."""

from collections import Counter
from dataclasses import dataclass

from uhdm_tools.core.summary import Summary
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.review.queue import ReviewQueue
from uhdm_tools.review.settings import ReviewSettings
from uhdm_tools.review.spot_check import SpotCheckTally


@dataclass(frozen=True)
class ReviewSummary(Summary):
    decision_counts: Counter[str]
    """The number of pairs that this review kept and dropped, under "keep" and "drop"."""
    spot_check: SpotCheckTally | None
    status_counts: Counter[str]
    """The number of rows in each status, after the review."""
    settings: ReviewSettings

    def describe(self) -> str:
        decisions, statuses = self.decision_counts, self.status_counts
        lines = []
        if decisions:
            lines.append(f"You kept {decisions['keep']:,} and dropped {decisions['drop']:,}.")
        if self.spot_check:
            lines.append(self.spot_check.describe())
        flagged = f"{statuses['review']:,} still flagged" if statuses["review"] else "none flagged"
        lines.append(f"The dataset has {statuses['keep']:,} kept, {flagged}, {statuses['drop']:,} dropped.")
        if statuses["failed"]:
            command = self.settings.format_command("review --web")
            lines.append(f"To rescue failed photos ({statuses['failed']:,}): {command}")
        return "\n".join(lines)

    def get_next_command(self) -> str:
        if self.status_counts["review"]:
            return self.settings.format_command("review")
        return self.settings.format_command("train" if self.status_counts["keep"] else "status")


def review_pairs(settings: ReviewSettings) -> ReviewSummary:
    """Prompt for a decision on each flagged pair, in the terminal or a browser. Return when the user finishes."""
    dataset = Dataset.open(settings.dataset)
    dataset.manifest.warm_caches()  # Also reports a corrupt manifest here, rather than in the page.
    queue = ReviewQueue(dataset, settings.sample, settings.seed)
    if settings.web:
        from uhdm_tools.review.web_api import ReviewServer

        ReviewServer(queue, settings).serve_until_finished()
    else:
        from uhdm_tools.review.terminal import TerminalReview

        TerminalReview(queue, settings).run()
    status_counts = Counter(row.status for row in dataset.manifest.read_rows().values())
    return ReviewSummary(queue.count_decisions(), queue.spot_check.count_decisions(), status_counts, settings)
