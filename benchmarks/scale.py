"""Time the dataset commands as the manifest grows: python -m benchmarks.scale [--rows N...] [--only PREFIX]

The pairs are tiny synthetic images, ten per source, so this measures the cost per row and not per pixel.
"""

import argparse
import hashlib
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Cost, Target, print_table, print_targets, run_module

CAPTURES_PER_SOURCE = 10
PAIR_SIZE = (96, 64)
MAX_FULL_IMPORT_ROW_COUNT = 500
FIRST_SPLIT = "split, first run"
MIN_CALL_SECONDS = 0.01  # The resolution of `os.times`.


class Timing(NamedTuple):
    row_count: int
    cost: Cost
    call_cpu_seconds: float


def make_dataset(root: Path, row_count: int) -> None:
    """Write a dataset in `set/` and the same pairs in UHDM's layout in `download/`, with hard links per source."""
    from tests.support.synthetic_datasets import CAMERAS, SCREENS, add_pairs, make_scene
    from uhdm_tools.dataset.manifest import make_photo_id

    sources = [make_scene(seed, *PAIR_SIZE) for seed in range(row_count // CAPTURES_PER_SOURCE)]
    dataset = add_pairs(root / "set", sources, suffix=".jpg")
    with dataset.manifest.edit() as rows:
        for source_index, original in enumerate(list(rows.values())):
            split = "test" if source_index % 10 == 0 else "train"
            download_directory = root / "download" / split / f"pair_{source_index // 100:02d}"
            download_directory.mkdir(parents=True, exist_ok=True)
            for capture_index in range(CAPTURES_PER_SOURCE):
                digest = hashlib.sha256(f"{source_index} {capture_index}".encode()).hexdigest()
                row_id = make_photo_id(digest) if capture_index else original.id
                row = rows[row_id] = original._replace(
                    id=row_id,
                    moire=original.moire.replace(original.id, row_id),
                    gt=original.gt.replace(original.id, row_id),
                    camera=CAMERAS[(source_index + capture_index) % len(CAMERAS)],
                    screen=SCREENS[source_index % len(SCREENS)],
                )
                for original_path, path in ((original.moire, row.moire), (original.gt, row.gt)):
                    name = f"{source_index % 100:02d}{capture_index:02d}_{path.rpartition('_')[2]}"
                    os.link(dataset.path(original_path), download_directory / name)
                    if capture_index:
                        os.link(dataset.path(original_path), dataset.path(path))


def write_unmeasured_import(root: Path) -> None:
    """Write the rows that `import` would, without measuring the pairs: that cost per pair is constant."""
    from uhdm_tools.dataset.digest_cache import DigestCache
    from uhdm_tools.dataset.directory import Dataset
    from uhdm_tools.dataset.external_layouts import read_external_dataset
    from uhdm_tools.importing.rows import make_external_rows

    dataset = Dataset(root / "imported")
    dataset.root.mkdir()
    new_rows = make_external_rows(dataset, read_external_dataset(root / "download"), DigestCache(dataset), {})
    with dataset.manifest.edit() as rows:
        rows.update({row.id: row._replace(status="keep", verdict="keep") for row in new_rows})
    (root / "imported/.cache").symlink_to(root / "set/.cache")  # The first split includes the near-duplicate search.


def iter_commands(root: Path, row_count: int) -> Iterator[tuple[str, str, tuple[object, ...]]]:
    """Yield the label, the stage and the arguments of each command to time."""
    dataset_option = "--dataset", root / "set"
    yield FIRST_SPLIT, "split", dataset_option
    yield "split, rerun", "split", dataset_option
    yield "verify", "verify", dataset_option
    yield "report", "report", dataset_option
    yield "export huggingface", "export huggingface", ("--out", root / "hub", *dataset_option)
    yield "export uhdm", "export uhdm", ("--out", root / "uhdm", *dataset_option)
    if row_count <= MAX_FULL_IMPORT_ROW_COUNT:
        yield "import", "import", (root / "download", "--dataset", root / "measured")
    write_unmeasured_import(root)
    yield "import, without measuring", "import", (root / "download", "--dataset", root / "imported")


def run_timed_command(result_path: Path, stage_name: str, arguments: list[str]) -> None:
    """Run a command, and write the CPU seconds that it used after its imports to `result_path`."""
    import uhdm_tools
    from uhdm_tools.cli.main import main as run_cli
    from uhdm_tools.workflow.stages import STAGES

    getattr(uhdm_tools, STAGES[stage_name].function.rpartition(".")[2])  # Imports the stage's modules.
    start_seconds = sum(os.times()[:4])
    try:
        run_cli([*stage_name.split(), *arguments])
    finally:
        result_path.write_text(str(sum(os.times()[:4]) - start_seconds))


def make_growth_target(label: str, small: Timing, large: Timing) -> Target:
    """Return the target that time and memory grow at most linearly with the row count."""
    row_ratio = large.row_count / small.row_count
    time_ratio = large.cost.cpu_seconds / small.cost.cpu_seconds
    memory_ratio = large.cost.peak_mb / small.cost.peak_mb
    call_ratio = large.call_cpu_seconds / max(small.call_cpu_seconds, MIN_CALL_SECONDS)
    measured = f"time x{time_ratio:.1f} (after imports x{call_ratio:.1f}), memory x{memory_ratio:.1f}"
    return Target(label, f"at most x{row_ratio:g}", measured, max(time_ratio, memory_ratio) <= row_ratio)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 500, 5000, 50_000])
    parser.add_argument("--only", default="", help="Time only the commands that start with this prefix.")
    options = parser.parse_args()
    timings_by_label: dict[str, list[Timing]] = defaultdict(list)
    for row_count in sorted(options.rows):
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory)
            result_path = root / "seconds"
            make_dataset(root, row_count)
            for label, stage_name, arguments in iter_commands(root, row_count):
                if label.startswith(options.only) or label == FIRST_SPLIT:  # The other commands need a split.
                    cost = run_module("benchmarks.scale", "--timed", result_path, stage_name, *arguments)
                    timings_by_label[label].append(Timing(row_count, cost, float(result_path.read_text())))
    table_rows = [
        (
            label,
            f"{row_count:,}",
            f"{cost.seconds:.1f}",
            f"{cost.cpu_seconds:.1f}",
            f"{call_seconds:.2f}",
            f"{cost.peak_mb:.0f}",
        )
        for label, timings in timings_by_label.items()
        for row_count, cost, call_seconds in timings
    ]
    print_table(("command", "rows", "wall s", "CPU s", "CPU s after imports", "peak MB"), table_rows)
    targets = [
        make_growth_target(label, *timings[-2:]) for label, timings in timings_by_label.items() if len(timings) > 1
    ]
    return 0 if print_targets(targets) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--timed"]:
        run_timed_command(Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
    sys.exit(main())
