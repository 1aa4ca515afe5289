"""An HTTP server for one single-page application, which runs until the page posts to /api/finish."""

import os
import socket
import sys
import threading
import webbrowser
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flask import Blueprint, Flask, Response, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import WSGIRequestHandler, make_server

from uhdm_tools.core.errors import UserError
from uhdm_tools.web.access_control import install_access_control
from uhdm_tools.web.parameters import JsonObject
from uhdm_tools.web.settings import PageSettings

_POLL_SECONDS = 0.05
_SHUTDOWN_TIMEOUT_SECONDS = 30
_MAX_REQUEST_BYTES = 32 << 20
# Above the ports that browsers block, and below every system's ephemeral range.
_DEFAULT_PORTS = range(20_000, 32_768)
# Windows reads these from the registry, where .js is often text/plain, which browsers refuse to run.
_MIME_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class PageServer:
    """Serves `package_directory`/static/index.html at /, and this package's static files at /common.

    Add routes to `app`. A route that raises `UserError` or `OSError` responds with status 409 and {"error": message}.

    Args:
        instance_name: Distinguishes servers of one `name` on one dataset, which need different default ports.
    """

    def __init__(self, name: str, package_directory: Path, settings: PageSettings, instance_name: str = "") -> None:
        self.app = app = Flask(name, root_path=str(package_directory))
        self.finished = threading.Event()
        self.access_key = install_access_control(app, settings.host)
        self._settings = settings
        port_seed = zlib.crc32(ascii((name, settings.dataset.resolve(), instance_name)).encode())
        self._default_port = _DEFAULT_PORTS[port_seed % len(_DEFAULT_PORTS)]
        app.config["MAX_CONTENT_LENGTH"] = _MAX_REQUEST_BYTES
        app.register_blueprint(Blueprint("common", __name__, static_folder="static", static_url_path="/common"))
        app.add_url_rule("/", "index", lambda: app.send_static_file("index.html"))
        app.post("/api/finish")(self._handle_finish)
        app.register_error_handler(UserError, lambda error: ({"error": str(error)}, 409))
        app.register_error_handler(OSError, _describe_os_error)
        app.register_error_handler(HTTPException, lambda error: ({"error": error.description}, error.code))
        app.after_request(_set_mime_type)

    def serve_until_finished(self) -> None:
        """Print the page's URL, open it in a browser if the settings ask for that, and block until it finishes."""
        with self.serve_in_background() as url:
            print(f"Open {url} in a browser. Ctrl-C stops the server.", flush=True)
            if self._settings.browser and _has_desktop():
                threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
            while not self.finished.wait(_POLL_SECONDS):  # On Windows, Ctrl-C cannot interrupt an unbounded wait.
                pass

    @contextmanager
    def serve_in_background(self) -> Iterator[str]:
        """Serve from a thread, and yield the page's URL. On exit, wait for the requests in progress."""
        is_stopping = threading.Event()
        request_threads: set[threading.Thread] = set()

        class RequestHandler(WSGIRequestHandler):
            def run_wsgi(self) -> None:
                request_threads.add(threading.current_thread())
                try:
                    # A browser opens connections in advance, and these outlive the listening socket.
                    self.close_connection = True
                    if not is_stopping.is_set():
                        super().run_wsgi()
                finally:
                    request_threads.remove(threading.current_thread())

            def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
                pass

        with self._open_listener() as listener:
            address, port = listener.getsockname()[:2]
            server = make_server(
                address, port, self.app, threaded=True, request_handler=RequestHandler, fd=listener.fileno()
            )
        server_thread = threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), daemon=True)
        server_thread.start()
        try:
            host = self._settings.host
            url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
            yield f"{url}?key={self.access_key}" if self.access_key else url
        finally:
            is_stopping.set()
            server.shutdown()
            for thread in (server_thread, *request_threads.copy()):
                thread.join(_SHUTDOWN_TIMEOUT_SECONDS)

    def _open_listener(self) -> socket.socket:
        host, port = self._settings.host, self._settings.port
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if port == 0:
            # The same port on each run lets an open tab reconnect after a restart.
            with suppress(OSError):
                return socket.create_server((host, self._default_port), family=family)
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            raise UserError(f"Cannot serve on {host}, port {port} ({error}): change --host or --port.") from error

    def _handle_finish(self) -> JsonObject:
        request.get_json()  # Another site cannot send JSON without a CORS preflight request.
        self.finished.set()
        return {}


def _describe_os_error(error: OSError) -> tuple[JsonObject, int]:
    hint = "close any program that has it open, check the free disk space, and try again"
    return {"error": f"Cannot use {error.filename or 'a file'} ({error.strerror}): {hint}."}, 409


def _set_mime_type(response: Response) -> Response:
    if response.status_code == 200 and (mime_type := _MIME_TYPES.get(Path(request.path).suffix)):
        response.mimetype = mime_type
    return response


def _has_desktop() -> bool:
    """Return whether there is a graphical session. Without one, `webbrowser` starts a text browser in the terminal."""
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
