"""The names of the published benchmark protocols."""

from typing import Literal

BenchmarkProtocol = Literal["uhdm", "fhdmi", "tip2018", "lcdmoire"]
