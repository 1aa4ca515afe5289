"""Settings shared by the commands that serve a page."""

from dataclasses import dataclass

from uhdm_tools.core.errors import UserError
from uhdm_tools.core.settings import DatasetSettings, option


@dataclass(frozen=True, kw_only=True)
class PageSettings(DatasetSettings):
    host: str = option(
        "127.0.0.1",
        "Address to serve the page on. A non-loopback address exposes it to your network, with an access key in "
        "its URL.",
    )
    port: int = option(
        0,
        "Port to serve the page on; 0 selects a free one, the same on each run if possible.",
        minimum=0,
        maximum=65535,
    )
    browser: bool = option(True, "Open the page in the default browser.")

    def check(self) -> None:
        if self.host in ("", "*", "0.0.0.0", "::"):
            raise UserError(f"--host cannot be {self.host!r}: specify the single address that browsers will use.")
