"""The HTTP interface of the slideshow page."""

import threading
from pathlib import Path, PurePosixPath

from flask import Response, abort, request

from uhdm_tools.capture.show.slideshow import Slideshow
from uhdm_tools.geometry.box import Size
from uhdm_tools.imaging.errors import MAX_SIDE
from uhdm_tools.imaging.png import encode_png
from uhdm_tools.imaging.transforms import shrink_to_fit
from uhdm_tools.web.parameters import JsonObject, get_body_field, get_query_integer
from uhdm_tools.web.server import PageServer

_UPCOMING_COUNT = 3  # The next source, and those that the page preloads.


class SlideshowServer(PageServer):
    """Serves the page for `slideshow`. Sources are identified by manifest path."""

    def __init__(self, slideshow: Slideshow) -> None:
        super().__init__("show", Path(__file__).parent, slideshow.settings, slideshow.settings.screen)
        self.slideshow = slideshow
        # Held during the shutter command too, so that a reloaded page waits for its outcome.
        self._lock = threading.Lock()
        self.app.get("/api/image")(self._get_image)
        self.app.post("/api/start-display")(self._start_display)
        self.app.post("/api/shutter")(self._take_photo)
        self.app.post("/api/end-display")(self._end_display)
        self.app.post("/api/seek")(self._seek_to_source)

    def _get_image(self) -> Response:
        """Decode here and not in the browser, so that the displayed pixels are those of the ground truth."""
        source = self._require_source(request.args.get("source", ""))
        width = get_query_integer("width", 1, MAX_SIDE)
        height = get_query_integer("height", 1, MAX_SIDE)
        image = self.slideshow.load_image(source)
        if image is None:
            abort(422, f"{source} cannot be displayed.")
        return Response(encode_png(shrink_to_fit(image, width, height)), mimetype="image/png")

    def _start_display(self) -> JsonObject:
        tab_id, source = get_body_field("tab_id", str), get_body_field("source", str)
        resolution, displayed_size = _get_body_size("resolution"), _get_body_size("displayed_size")
        with self._lock:
            self.slideshow.start_display(tab_id, source, resolution, displayed_size)
        return {}

    def _take_photo(self) -> JsonObject:
        with self._lock:
            self.slideshow.take_photo(get_body_field("tab_id", str))
        return {}

    def _end_display(self) -> JsonObject:
        """End the tab's display, if it has one, and return the status."""
        with self._lock:
            self.slideshow.end_display(get_body_field("tab_id", str), is_done=get_body_field("is_done", bool))
            if self.slideshow.progress.get_next_source() is None:
                self.slideshow.add_new_sources()
            return self._describe_status()

    def _seek_to_source(self) -> JsonObject:
        source = self._require_source(get_body_field("source", str))
        with self._lock:
            self.slideshow.end_display(get_body_field("tab_id", str))
            self.slideshow.progress.seek_to(source)
        return {}

    def _describe_status(self) -> JsonObject:
        slideshow = self.slideshow
        settings, progress = slideshow.settings, slideshow.progress
        upcoming = progress.list_upcoming(_UPCOMING_COUNT)
        return {
            "screen": settings.screen,
            "interval_seconds": settings.interval,
            "settle_seconds": settings.settle,
            "has_shutter": bool(settings.shutter),
            "has_start_option": settings.start is not None,
            "is_new_round": slideshow.is_new_round and not slideshow.displayed_sources,
            "source_count": len(progress.sources),
            "pending_count": progress.count_pending(),
            "upcoming": upcoming,
            "next_number": progress.sources.index(upcoming[0]) + 1 if upcoming else None,
            "previous": progress.get_previous_source(),
            "is_viewpoint_due": progress.is_viewpoint_due,
            "skipped": [f"{PurePosixPath(source).name}: {cause}." for source, cause in progress.skipped.items()],
        }

    def _require_source(self, source: str) -> str:
        if source not in self.slideshow.progress.sources:
            abort(404, f"{source} is not one of the slideshow's sources.")
        return source


def _get_body_size(name: str) -> Size:
    match get_body_field(name, list):
        case [int(width), int(height)] if width > 0 and height > 0:
            return width, height
    abort(400, f"{name} must be a positive width and height.")
