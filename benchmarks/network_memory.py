"""Peak resident memory of restoring one image on the CPU in fp32, with each of the UHDM paper's comparison networks.

    python -m benchmarks.network_memory [--model NAME ...] [--size 3840x2160] [--max-tiles N]

Each network runs in a new process with random weights. The exit status is 1 if one exceeds the target.
"""

import contextlib
import itertools
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np

from uhdm_tools.core.settings import parse_screen_size

TARGET_BYTES = 8 * 10**9
NETWORKS = ("dmcnn", "dmcnn-sam", "mddm", "mddm-sam", "wdnet", "mopnet", "fhde2net", "mbcnn-sam", "esdnet-a-plus")


class TileLimitError(Exception):
    """Ends a run after `--max-tiles` overlapping tiles."""


def measure_peak_memory(name: str, width: int, height: int, max_tiles: int | None) -> tuple[str, int]:
    """Return the engine's name and this process's peak resident bytes."""
    from uhdm_tools.models.catalog import build_model
    from uhdm_tools.models.restorer import Restorer

    restorer = Restorer(build_model(name))
    make_tile_predictor, tile_indices = restorer.model.make_tile_predictor, itertools.count()

    def make_limited_predictor(images):
        predict_tile = make_tile_predictor(images)

        def predict_until_limit(bounds):
            if next(tile_indices) == max_tiles:
                raise TileLimitError
            return predict_tile(bounds)

        return predict_until_limit

    restorer.model.make_tile_predictor = make_limited_predictor
    engine_name = type(restorer.select_engine(height, width)).__name__
    with contextlib.suppress(TileLimitError):
        restorer.restore(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    return engine_name, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@click.command(help=__doc__)
@click.option("--model", "names", multiple=True, default=NETWORKS)
@click.option("--size", default="3840x2160")
@click.option("--max-tiles", type=int, help="Stop after this many overlapping tiles, which all have the same size.")
def main(names: tuple[str, ...], size: str, max_tiles: int | None) -> None:
    is_within_target = True
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            future = executor.submit(measure_peak_memory, name, *parse_screen_size(size, "--size"), max_tiles)
            engine_name, peak_bytes = future.result()
        click.echo(f"{name:<14} {engine_name:<18} {peak_bytes / 1e9:.2f} GB")
        is_within_target &= peak_bytes <= TARGET_BYTES
    sys.exit(0 if is_within_target else 1)


if __name__ == "__main__":
    main()
