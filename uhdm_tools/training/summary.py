"""The result of `uhdm train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uhdm_tools.core.summary import Summary
from uhdm_tools.models.restorer import APPROXIMATE_NOTE
from uhdm_tools.training.validation import ValidationScores


@dataclass(frozen=True)
class TrainSummary(Summary):
    """The state of a finished run. `val` and `test` are the scores of last.pt, or None for a split without pairs."""

    model: str
    run_directory: Path
    checkpoint: Path
    """best.pt if a val split selected one, else last.pt."""
    step_count: int
    new_step_count: int
    """The steps taken by this call, excluding those before resuming."""
    val: ValidationScores | None
    test: ValidationScores | None
    test_digest: str | None
    best_step: int | None
    converged: bool
    """Whether a plateau schedule ended the run."""
    is_approximate: bool
    """Whether this call scored any pair in overlapping tiles."""
    next_command: str
    is_main_rank: bool = True
    """Other ranks print nothing."""

    def describe(self) -> str:
        if not self.is_main_rank:
            return ""
        if self.new_step_count:
            lines = [f"Trained {self.model} to step {self.step_count}, in {self.run_directory}."]
        else:
            hint = (
                "Its plateau schedule has converged" if self.converged else "Increase --epochs or --steps to continue"
            )
            lines = [f"The run in {self.run_directory} has already ended, at step {self.step_count}. {hint}."]
        lines += [f"  {split}: {scores}" for split, scores in (("val", self.val), ("test", self.test)) if scores]
        if self.test and self.test_digest:
            lines.append(f"  test digest: {self.test_digest}")
        if self.best_step not in (None, self.step_count):
            lines.append(f"  These scores are for last.pt. best.pt, from step {self.best_step}, has a higher val PSNR.")
        if self.is_approximate:
            lines.append(APPROXIMATE_NOTE)
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        if not self.is_main_rank:
            return {}
        return {
            "model": self.model,
            "out": str(self.run_directory),
            "checkpoint": str(self.checkpoint),
            "steps": self.step_count,
            "new_steps": self.new_step_count,
            "best_step": self.best_step,
            "converged": self.converged,
            "val": self.val and self.val._asdict(),
            "test": self.test and self.test._asdict(),
            "test_digest": self.test_digest,
            "approximate": self.is_approximate,
            "next": self.next_command,
        }

    def get_next_command(self) -> str | None:
        return self.next_command if self.is_main_rank else None
