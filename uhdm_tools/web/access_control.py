"""Access control: the server answers only its own page, in a browser that was given its URL."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request

_LOOPBACK_NAMES = {"localhost", "127.0.0.1", "::1"}
_ACCESS_KEY_BYTES = 9
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def install_access_control(app: Flask, host: str) -> str:
    """Make `app` reject other origins, and host names other than `host`.

    Returns:
        The access key that the URL must carry, or an empty string if `host` is a loopback address.
    """
    access_key = "" if _is_loopback(host) else secrets.token_urlsafe(_ACCESS_KEY_BYTES)
    allowed_names = {host.lower()} | (set() if access_key else _LOOPBACK_NAMES)
    cookie_name = f"uhdm-{app.name}"

    def is_access_key(text: str) -> bool:
        return secrets.compare_digest(text.encode(), access_key.encode())

    @app.before_request
    def check_request() -> None:
        # Any port is allowed, since an SSH tunnel may change it. DNS rebinding cannot forge the host name.
        if urlsplit(f"//{request.host}").hostname not in allowed_names:
            abort(403, "This page is not served under that host name: use the URL that the command printed.")
        is_same_origin = request.origin in (None, f"http://{request.host}")
        if not is_same_origin or request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            abort(403, "Cross-site requests are rejected: paste the URL into the address bar.")
        if access_key and not is_access_key(request.args.get("key") or request.cookies.get(cookie_name, "")):
            abort(403, "The access key is missing or wrong: use the full URL that the command printed.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_SECURITY_HEADERS)
        if access_key and is_access_key(request.args.get("key", "")):
            response.set_cookie(cookie_name, access_key, httponly=True, samesite="Strict")
        return response

    return access_key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
