"""Measure the false alarm and detection rates of `uhdm align` on real photos, which are model-labelled.

    UHDM_SHARED=DIRECTORY python -m benchmarks.verdicts [--part develop] [--work DIRECTORY]

Tune on `--part develop` only. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import print_targets

from .faults import FAULT_KINDS
from .labels import PARTS, UHDM_SET, read_labels
from .report import evaluate_targets, print_errors, print_rates
from .sessions import Runner


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", choices=PARTS, help="use one half of the photos (default: both)")
    parser.add_argument("--fault-count", type=int, default=500, help="number of faults to inject (default: 500)")
    parser.add_argument(
        "--fault-fraction", type=float, default=0.25, help="maximum faulty fraction of a session (default: 0.25)"
    )
    parser.add_argument("--seed", type=int, default=0, help="seed of the injected faults (default: 0)")
    parser.add_argument("--kinds", nargs="+", choices=FAULT_KINDS, default=list(FAULT_KINDS), help="default: all")
    parser.add_argument("--work", type=Path, help="keep datasets and injected photos here; later runs reuse the photos")
    parser.add_argument(
        "--reuse-datasets", action="store_true", help="report on the datasets in --work without realigning"
    )
    parser.add_argument("--workers", type=int, help="passed to `uhdm align`")
    arguments = parser.parse_args()
    arguments.real_directory = Path(os.environ.get("UHDM_SHARED", ""), "real").resolve()
    if not (arguments.real_directory / UHDM_SET).is_dir():
        parser.error(f"set UHDM_SHARED to the directory that contains real/{UHDM_SET}")
    if arguments.fault_count < 0 or arguments.seed < 0:
        parser.error("--fault-count and --seed must not be negative")
    if not 0 < arguments.fault_fraction <= 1:
        parser.error(f"--fault-fraction must be in (0, 1], not {arguments.fault_fraction}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    photos = read_labels(arguments.real_directory, arguments.part)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(arguments.work or temporary_directory, arguments.part or "all").resolve()
        runner = Runner(arguments.real_directory, work_directory, arguments.workers, arguments.reuse_datasets)
        originals = runner.align_originals(photos)
        faults = runner.inject_faults(
            originals, list(dict.fromkeys(arguments.kinds)), arguments.fault_count, arguments.seed
        )
        injected = runner.align_injected(photos, faults, arguments.fault_fraction)
    if arguments.part == "develop":  # listing the report part's errors would invite tuning on them
        print_errors(originals, injected)
    print_rates(originals, injected)
    sys.exit(not print_targets(evaluate_targets(originals, injected)))


if __name__ == "__main__":
    main()
