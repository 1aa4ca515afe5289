"""The terminal frontend: one prompt per pair, and one key per answer."""

import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import NamedTuple

import click
import numpy as np

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.text import format_count, replace_unprintable
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.imaging.write import write_image
from uhdm_tools.review.pair_view import PairView
from uhdm_tools.review.queue import Decision, ReviewQueue
from uhdm_tools.review.settings import ReviewSettings
from uhdm_tools.review.terminal_graphics import ENCODERS, detect_graphics_protocol
from uhdm_tools.review.terminal_preview import render_preview

PREVIEW_NAME = "review-preview.png"

_COMMANDS = ("keep", "drop", "skip", "undo", "open", "quit")
_COMMANDS_BY_INPUT = {text: command for command in _COMMANDS for text in (command, command[0])}
_PROMPT = "[k]eep  [d]rop  [s]kip  [u]ndo  [o]pen preview  [q]uit > "
_FINAL_PROMPT = "\nThat was the last pair. [u]ndo, or any other key to finish > "


class _Step(NamedTuple):
    row_id: str
    answer_id: str | None
    """None if the row was skipped."""


class TerminalReview:
    def __init__(self, queue: ReviewQueue, settings: ReviewSettings) -> None:
        self._queue = queue
        self._is_spot_check = settings.sample is not None
        self._is_interactive = sys.stdin.isatty()
        protocol = settings.graphics
        if protocol == "auto" and sys.stdout.isatty():
            protocol = detect_graphics_protocol(os.environ)
        self._encode_inline = ENCODERS.get(protocol)
        self._preview_path = queue.dataset.cache_dir / PREVIEW_NAME
        self._previews: dict[Row, Future[np.ndarray]] = {}
        self._steps: list[_Step] = []
        self._undone_row_id: str | None = None

    def run(self) -> None:
        """Prompt until no pair is pending, the user quits, or the input ends."""
        with ThreadPoolExecutor(1) as executor:
            while (pending_rows := self._list_pending_rows()) or self._steps:
                if pending_rows:
                    self._show_row(pending_rows, executor)
                    command = self._prompt_for_command()
                else:
                    command = "undo" if self._read_command(_FINAL_PROMPT) == "undo" else "quit"
                match command:
                    case "quit":
                        return
                    case "undo":
                        self._undo_step()
                    case "skip":
                        self._steps.append(_Step(pending_rows[0].id, None))
                    case _:
                        self._save_decision(pending_rows[0], "keep" if command == "keep" else "drop")

    def _list_pending_rows(self) -> list[Row]:
        """Read the manifest for each prompt, so that pairs flagged by a running `align` are included."""
        if self._is_spot_check:
            rows = [row for row in self._queue.spot_check.list_rows() if row.decided_by == "auto"]
        else:
            rows = self._queue.list_rows("review")
        skipped_ids = {step.row_id for step in self._steps if step.answer_id is None}
        rows = [row for row in rows if row.id not in skipped_ids]
        return sorted(rows, key=lambda row: row.id != self._undone_row_id)

    def _show_row(self, pending_rows: list[Row], executor: ThreadPoolExecutor) -> None:
        # The next preview is rendered while the user looks at this one.
        self._previews = {
            row: self._previews.get(row) or executor.submit(self._render_preview, row) for row in pending_rows[:2]
        }
        row, step_count = pending_rows[0], len(self._steps)
        click.echo()
        notes = [_describe_row(row), self._show_preview(row)]
        if tally := self._queue.spot_check.count_decisions():
            notes.append(tally.describe())
        elif shared_count := self._count_same_cause(pending_rows) - 1:
            notes.append(f"Same cause as the next {format_count(shared_count, 'pair')}: --web answers them together.")
        heading = f"[{step_count + 1}/{step_count + len(pending_rows)}] {row.capture or row.moire}"
        click.secho(replace_unprintable(heading), bold=True)
        reason_color = "yellow" if row.reason else None
        click.secho(replace_unprintable(f"  {row.reason or 'Kept automatically.'}"), fg=reason_color)
        for note in notes:
            click.echo(replace_unprintable(f"  {note}"))

    def _count_same_cause(self, rows: list[Row]) -> int:
        get_cause_id = self._queue.order.get_cause_id
        return len(list(takewhile(get_cause_id(rows[0]).__eq__, map(get_cause_id, rows))))

    def _render_preview(self, row: Row) -> np.ndarray:
        return render_preview(PairView(self._queue.dataset, row))

    def _show_preview(self, row: Row) -> str:
        """Write the preview and display it inline if possible. Return a line that gives its path, or the error."""
        try:
            preview = self._previews[row].result()
        except UserError as error:
            self._preview_path.unlink(missing_ok=True)  # It shows the previous pair.
            return f"No preview. {error}"
        write_image(self._preview_path, preview)
        if self._encode_inline:
            click.echo(self._encode_inline(preview), color=True)
        return f"Preview: {self._preview_path}"

    def _prompt_for_command(self) -> str:
        while True:
            command = self._read_command(_PROMPT)
            if command is None:
                click.echo("Answer k, d, s, u, o or q.")
            elif command != "open":
                return command
            elif self._preview_path.exists():
                click.launch(str(self._preview_path))

    def _read_command(self, prompt: str) -> str | None:
        """Read one key, or one non-blank line of piped input. Return None if it is not a command."""
        click.echo(prompt, nl=False)
        try:
            text = click.getchar() if self._is_interactive else next(filter(str.strip, iter(sys.stdin.readline, "")))
        except EOFError, StopIteration:
            text = "quit"
        command = _COMMANDS_BY_INPUT.get(text.strip("\ufeff \t\r\n").lower())
        click.echo(command or "")
        return command

    def _save_decision(self, row: Row, decision: Decision) -> None:
        try:
            if decision == "keep" and (preview_error := self._previews[row].exception()):
                del self._previews[row]  # The user may now repair the file.
                raise UserError(f"A pair that cannot be displayed cannot be kept. {preview_error}")
            answer = self._queue.save_decision({row.id: row.decision_state}, decision)
        except UserError as error:
            if not self._is_interactive:  # The remaining lines would answer for the wrong pairs.
                raise
            click.secho(replace_unprintable(f"Not saved. {error}"), fg="red")
        else:
            self._steps.append(_Step(row.id, answer.id))

    def _undo_step(self) -> None:
        if not self._steps:
            click.echo("There is nothing to undo.")
            return
        self._undone_row_id, answer_id = self._steps.pop()
        if answer_id is not None and self._queue.undo_answer(answer_id).skipped_ids:
            click.echo("Not undone: another command has changed that pair since.")


def _describe_row(row: Row) -> str:
    fields = (
        "error not measurable" if row.error_px is None else f"error {row.error_px:.2f} px",
        row.source and f"source {row.source}",
        row.camera,
        row.screen,
        row.id,
    )
    return " | ".join(filter(None, fields))
