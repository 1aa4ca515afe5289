"""The HTTP interface of the review page. Images are requested by row, so no request can name an arbitrary file."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast, get_args

import numpy as np
from flask import Response, abort, request

from uhdm_tools.core.text import format_count
from uhdm_tools.dataset.align_state import list_known_sources
from uhdm_tools.dataset.geometry_record import read_record
from uhdm_tools.dataset.manifest import STATUSES, Row
from uhdm_tools.dataset.manifest_store import RowChangedError
from uhdm_tools.geometry.box import Box, get_size
from uhdm_tools.imaging.errors import MAX_SIDE
from uhdm_tools.imaging.jpeg import encode_jpeg
from uhdm_tools.imaging.read import read_photo, read_source
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.review.image_cache import ImageCache
from uhdm_tools.review.pair_view import Layer, parse_fault_box
from uhdm_tools.review.queue import Answer, Decision, DecisionState, ReviewQueue
from uhdm_tools.review.settings import ReviewSettings
from uhdm_tools.web.parameters import JsonObject, get_body_field, get_query_integer
from uhdm_tools.web.server import PageServer

_FILTER_COLUMNS = ("fault", "camera", "screen", "content")
_TEXT_COLUMNS = (*_FILTER_COLUMNS, "id", "reason", "capture", "source")
_NUMBER_COLUMNS = ("width", "height", "error_px", "measured", "moire_strength", "colour_shift")
_MAX_LAYERS = 2
_MAX_LEVEL = 16
_SOURCES_PER_PAGE = 24
_RESCUE_IMAGE_SIZE = 2560
_RESCUE_IMAGE_QUALITY = 92


class ReviewServer(PageServer):
    """Serves the page for `queue`. It has no per-tab state: an answer carries the displayed row states."""

    def __init__(self, queue: ReviewQueue, settings: ReviewSettings) -> None:
        super().__init__("review", Path(__file__).parent, settings)
        self._queue = queue
        self._dataset = queue.dataset
        self._images = ImageCache(queue.dataset)
        self._initial_tab = "review" if settings.sample is None else "sample"
        self.app.get("/api/list")(self._list_queue)
        self.app.get("/api/rows")(self._describe_rows)
        self.app.post("/api/decide")(self._save_decision)
        self.app.post("/api/undo")(self._undo_answer)
        self.app.get("/api/rows/<row_id>")(self._describe_pair)
        self.app.get("/api/rows/<row_id>/region")(self._get_region)
        self.app.get("/api/rows/<row_id>/thumbnail")(self._get_thumbnail)
        self.app.get("/api/rows/<row_id>/photo")(self._get_photo)
        self.app.get("/api/rows/<row_id>/sources")(self._search_sources)
        self.app.get("/api/rows/<row_id>/source")(self._get_source)
        self.app.post("/api/rows/<row_id>/rescue")(self._save_rescue)

    def _list_queue(self) -> JsonObject:
        """Return one tab's rows in review order, and each filter's values with their counts."""
        tab = request.args.get("tab") or self._initial_tab
        rows = self._queue.spot_check.list_rows() if tab == "sample" else self._queue.list_rows(tab)
        choices = {
            column: Counter(filter(None, (getattr(row, column) for row in rows))).most_common()
            for column in _FILTER_COLUMNS
        }
        for column in _FILTER_COLUMNS:
            if value := request.args.get(column):
                rows = [row for row in rows if getattr(row, column) == value]
        if text := request.args.get("search", "").casefold():
            rows = [row for row in rows if text in f"{row.id} {row.capture} {row.source} {row.reason}".casefold()]
        return self._make_update(rows) | {
            "dataset": self._dataset.root.name,
            "tab": tab,
            "choices": choices,
            "cause_ids": list(map(self._queue.order.get_cause_id, rows)),
        }

    def _describe_rows(self) -> list[JsonObject]:
        return list(map(_describe_row, self._queue.find_rows(request.args.getlist("id"))))

    def _save_decision(self) -> tuple[JsonObject, int]:
        decision = get_body_field("decision", str)
        if decision not in get_args(Decision):
            abort(400, "decision must be keep or drop.")
        states = {row_id: _parse_state(state) for row_id, state in get_body_field("states", dict).items()}
        return self._save_answer(states, lambda: self._queue.save_decision(states, cast(Decision, decision)))

    def _save_answer(self, states: Mapping[str, DecisionState], save: Callable[[], Answer]) -> tuple[JsonObject, int]:
        """Call `save`. If it finds rows that are no longer in `states`, respond with their current states."""
        try:
            answer = save()
        except RowChangedError:
            current_states = {row.id: row.decision_state for row in self._queue.find_rows(states)}
            changed_ids = [row_id for row_id, state in states.items() if current_states.get(row_id) != state]
            message = (
                f"Another tab or command has changed {format_count(len(changed_ids), 'displayed pair')}: check the "
                "current state, and answer again."
            )
            update = self._make_update(self._queue.find_rows(changed_ids))
            return update | {"error": message, "changed_ids": changed_ids}, 409
        return self._make_update(answer.rows) | {"answer_id": answer.id}, 200

    def _undo_answer(self) -> JsonObject:
        result = self._queue.undo_answer(get_body_field("answer_id", str))
        return self._make_update(result.rows) | {"skipped_count": len(result.skipped_ids)}

    def _make_update(self, rows: list[Row]) -> JsonObject:
        """Return the states of `rows` and the dataset's totals, in a form that is compact enough for 50,000 rows."""
        status_counts = Counter(row.status for row in self._dataset.manifest.read_rows().values())
        tally = self._queue.spot_check.count_decisions()
        return {
            "rows": [(row.id, *row.decision_state) for row in rows],
            "counts": {status: status_counts[status] for status in STATUSES},
            "spot_check": tally and tally._asdict() | {"description": tally.describe()},
        }

    def _describe_pair(self, row_id: str) -> JsonObject:
        pair = self._images.get_pair(self._require_row(row_id))
        return _describe_row(pair.row) | {
            "width": pair.width,
            "height": pair.height,
            "max_error_point": pair.max_error_point,
            "initial_center": pair.initial_center,
            "error_map": pair.record.error_map if pair.record else [],
        }

    def _get_region(self, row_id: str) -> Response:
        """Return one region of a pair in each of the requested layers, stacked vertically."""
        pair = self._images.get_pair(self._require_row(row_id))
        layers = request.args.get("layers", "").split(",")
        if len(layers) > _MAX_LAYERS or not set(layers) <= set(get_args(Layer)):
            abort(400, f"layers must be at most {_MAX_LAYERS} of {', '.join(get_args(Layer))}.")
        level = get_query_integer("level", 0, _MAX_LEVEL)
        box = Box(
            get_query_integer("x", 0, (pair.width - 1) >> level),
            get_query_integer("y", 0, (pair.height - 1) >> level),
            get_query_integer("width", 1, MAX_SIDE),
            get_query_integer("height", 1, MAX_SIDE),
        )
        regions = [pair.render_region(cast(Layer, layer), box, level) for layer in layers]
        return _make_jpeg_response(encode_jpeg(np.vstack(regions)))

    def _get_thumbnail(self, row_id: str) -> Response:
        is_fault_crop = "fault" in request.args
        return _make_jpeg_response(self._images.get_thumbnail(self._require_row(row_id), is_fault_crop=is_fault_crop))

    def _get_photo(self, row_id: str) -> Response:
        return _make_rescue_image_response(read_photo(self._dataset.path(self._require_row(row_id).capture)))

    def _search_sources(self, row_id: str) -> JsonObject:
        """Return one page of the sources whose path contains the search text, the best matches first."""
        text = request.args.get("search", "").casefold()
        sources = [source for source in self._list_sources(row_id) if text in source.casefold()]
        offset = get_query_integer("offset", 0, len(sources))
        return {"sources": sources[offset : offset + _SOURCES_PER_PAGE], "total_count": len(sources)}

    def _get_source(self, row_id: str) -> Response:
        source = self._require_source(row_id, request.args.get("name", ""))
        if "thumbnail" in request.args:
            return _make_jpeg_response(self._images.get_source_thumbnail(source))
        return _make_rescue_image_response(read_source(self._dataset.path(source)))

    def _save_rescue(self, row_id: str) -> tuple[JsonObject, int]:
        source_path = self._dataset.path(self._require_source(row_id, get_body_field("source", str)))
        photo_path = self._dataset.path(self._require_row(row_id).capture)
        state = _parse_state(get_body_field("state", list))
        photo_fractions, source_fractions = _get_body_points("photo_points"), _get_body_points("source_points")
        # A fraction of 0 is the image's outer edge, half a pixel before the first pixel's center.
        photo_points = photo_fractions * get_size(read_photo(photo_path)) - 0.5
        source_points = source_fractions * get_size(read_source(source_path)) - 0.5
        return self._save_answer(
            {row_id: state}, lambda: self._queue.save_rescue(row_id, state, source_path, photo_points, source_points)
        )

    def _require_row(self, row_id: str) -> Row:
        return self._dataset.manifest.read_rows().get(row_id) or abort(
            404, f"Row {row_id} is no longer in the manifest."
        )

    def _list_sources(self, row_id: str) -> list[str]:
        row, record = self._require_row(row_id), read_record(self._dataset, row_id)
        sources = [*(record.candidates if record else ()), row.source, *list_known_sources(self._dataset)]
        return list(filter(None, dict.fromkeys(sources)))

    def _require_source(self, row_id: str, source: str) -> str:
        if source not in self._list_sources(row_id):
            abort(404, f"{source} is not one of the dataset's sources.")
        return source


def _describe_row(row: Row) -> JsonObject:
    columns = {column: getattr(row, column) for column in (*_TEXT_COLUMNS, *_NUMBER_COLUMNS)}
    return columns | {"has_pair": row.has_pair, "fault_box": parse_fault_box(row)}


def _parse_state(value: object) -> DecisionState:
    match value:
        case [str(pair_hash), str(status), str(decided_by)]:
            return pair_hash, status, decided_by
    abort(400, "A row state must be [pair_hash, status, decided_by].")


def _get_body_points(name: str) -> np.ndarray:
    """Return (4, 2) points as fractions of an image's width and height, since the page has downscaled copies."""
    try:
        points = np.array(get_body_field(name, list), float).reshape(4, 2)
    except ValueError, TypeError:
        points = np.full((4, 2), np.nan)
    if not np.isfinite(points).all():
        abort(400, f"{name} must be four points.")
    return points


def _make_rescue_image_response(image: np.ndarray) -> Response:
    downscaled = shrink_to_fit(image, _RESCUE_IMAGE_SIZE, _RESCUE_IMAGE_SIZE)
    return _make_jpeg_response(encode_jpeg(downscaled, _RESCUE_IMAGE_QUALITY))


def _make_jpeg_response(jpeg: bytes) -> Response:
    return Response(jpeg, mimetype="image/jpeg")
