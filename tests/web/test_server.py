"""Access control, request validation and the life cycle of the pages' server."""

import json
import subprocess
import sys
import urllib.request
from urllib.parse import urlsplit

import pytest

from tests.support.review import TIMEOUT_SECONDS, make_block_image, make_dataset, make_row, read_column
from uhdm_tools.capture.show.server import SlideshowServer
from uhdm_tools.capture.show.settings import ShowSettings
from uhdm_tools.capture.show.slideshow import Slideshow
from uhdm_tools.core.errors import UserError
from uhdm_tools.imaging.write import write_image
from uhdm_tools.review.queue import ReviewQueue
from uhdm_tools.review.settings import ReviewSettings
from uhdm_tools.review.web_api import ReviewServer

ROW_STATE = ["h1", "review", "auto"]
KEEP_REQUEST = {"decision": "keep", "states": {"a": ROW_STATE}}
DISPLAY_REQUEST = {"tab_id": "1", "source": "sources/one.png", "resolution": [8, 6], "displayed_size": [4, 3]}


@pytest.fixture
def dataset(tmp_path):
    write_image(tmp_path / "private.png", make_block_image(0))
    write_image(tmp_path / "set/sources/one.png", make_block_image(1))
    return make_dataset(tmp_path / "set", [make_row("a", source="sources/one.png")])


def create_review_server(dataset, **options):
    return ReviewServer(ReviewQueue(dataset), ReviewSettings(dataset=dataset.root, **options))


def create_slideshow_server(dataset):
    return SlideshowServer(Slideshow(ShowSettings(dataset=dataset.root)))


@pytest.fixture(params=[create_review_server, create_slideshow_server])
def server(request, dataset):
    return request.param(dataset)


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "127.0.0.1:8000", "Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://localhost:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_other_origins_and_host_names_are_rejected(server, headers, expected_status):
    client = server.app.test_client()
    assert client.get("/", headers=headers).status_code == expected_status
    assert client.post("/api/finish", json={}, headers=headers).status_code == expected_status
    assert server.finished.is_set() == (expected_status == 200)


def test_post_without_the_json_content_type_changes_nothing(dataset):
    client = create_review_server(dataset).app.test_client()
    assert client.post("/api/decide", data=json.dumps(KEEP_REQUEST)).status_code == 415
    assert read_column(dataset) == {"a": "review"}


@pytest.mark.parametrize(
    "path", ["/static/../run.py", "/common/%2e%2e/server.py", "/data_manifest.csv", "/pairs/a_gt.png"]
)
def test_only_static_files_are_served(server, path):
    assert server.app.test_client().get(path).status_code == 404


@pytest.mark.parametrize(
    ("create_server", "path", "parameter"),
    [(create_review_server, "/api/rows/a/source", "name"), (create_slideshow_server, "/api/image", "source")],
)
def test_only_known_sources_are_served(dataset, create_server, path, parameter):
    client = create_server(dataset).app.test_client()
    names = ["sources/one.png", "../private.png", str(dataset.root.parent / "private.png")]
    responses = [client.get(path, query_string={parameter: name, "width": 9, "height": 9}) for name in names]
    assert [response.status_code for response in responses] == [200, 404, 404]


def test_malformed_request_names_the_parameter(dataset):
    client = create_review_server(dataset).app.test_client()
    rescue_request = {"state": ROW_STATE, "source": "sources/one.png", "photo_points": [[0, 0]], "source_points": []}
    for parameter, response in (
        ("decision", client.post("/api/decide", json=[])),
        ("decision", client.post("/api/decide", json=KEEP_REQUEST | {"decision": "failed"})),
        ("state", client.post("/api/decide", json=KEEP_REQUEST | {"states": {"a": "h1"}})),
        ("photo_points", client.post("/api/rows/a/rescue", json=rescue_request)),
        (" x,", client.get("/api/rows/a/region?layers=photo&level=0&x=320&y=0&width=1&height=1")),
        ("layers", client.get("/api/rows/a/region?layers=other")),
    ):
        assert response.status_code == 400
        assert parameter in response.json["error"]


def test_non_loopback_host_requires_the_access_key(dataset):
    server = create_review_server(dataset, host="rig.example")  # Never served: the client calls the application.
    client, base_url = server.app.test_client(), "http://rig.example"
    assert client.get("/api/list", base_url=base_url).status_code == 403
    assert client.get("/?key=é", base_url=base_url).status_code == 403
    assert client.get(f"/?key={server.access_key}", base_url=base_url).status_code == 200
    assert client.get("/api/list", base_url=base_url).status_code == 200


def test_port_in_use_is_an_error_only_if_it_was_specified(dataset):
    with create_review_server(dataset).serve_in_background() as url:
        with create_review_server(dataset).serve_in_background() as second_url:
            assert second_url != url
        with pytest.raises(UserError, match="--port"):
            create_review_server(dataset, port=urlsplit(url).port, browser=False).serve_until_finished()


@pytest.mark.parametrize(
    ("arguments", "path", "body", "expected_summary"),
    [
        (["review", "--web"], "api/decide", KEEP_REQUEST, "You kept 1"),
        (
            ["show", "--start", "1"],
            "api/start-display",
            DISPLAY_REQUEST,
            "Remaining: 1. Run this again without --start",
        ),
    ],
)
def test_command_serves_on_loopback_until_the_page_finishes(dataset, arguments, path, body, expected_summary):
    command = [sys.executable, "-m", "uhdm_tools", *arguments, "--no-browser", "--dataset", dataset.root]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert urlsplit(url).hostname == "127.0.0.1"
            for endpoint in (path, "api/finish"):
                with opener.open(urllib.request.Request(url + endpoint, data, headers)) as response:
                    response.read()
            assert expected_summary in process.communicate(timeout=TIMEOUT_SECONDS)[0]
        finally:
            process.kill()
    assert process.returncode == 0
