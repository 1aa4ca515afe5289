"""The latency of review and status: `python -m benchmarks.review [page] [terminal]`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from playwright.sync_api import Page

from benchmarks.measure import Target, print_table, print_targets
from tests.support.browser import launch_chromium
from tests.support.synthetic_datasets import CAMERAS, SCREENS, add_pairs, make_scene
from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.geometry_record import GeometryRecord, write_record
from uhdm_tools.dataset.manifest import Row
from uhdm_tools.dataset.slideshow_log import SlideshowLogWriter

WIDTH, HEIGHT = 4032, 3024
DISTINCT_PAIR_COUNT = 4  # Nothing is cached between rows, so more would only lengthen the setup.
DISPLAYABLE_ROW_COUNT = 200
PACED_ANSWER_COUNT = 30
PACED_INTERVAL_SECONDS = 0.5
UNPACED_ANSWER_COUNT = 40
TERMINAL_ANSWER_COUNT = 8

# `latency` resolves to the time from the next key's own timestamp until the next pair has been painted.
_ARM_TIMER_SCRIPT = """() => {
  let keyTime;
  addEventListener("keydown", (event) => (keyTime = event.timeStamp), { capture: true, once: true });
  window.latency = new Promise((resolve) => {
    new MutationObserver((_, observer) => {
      observer.disconnect();
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - keyTime)));
    }).observe(document.body, { attributeFilter: ["data-row-id"] });
  });
}"""
_DECODE_FILES_SCRIPT = """async (urls) => {
  const start = performance.now();
  await Promise.all(urls.map((src) => Object.assign(new Image(), { src }).decode()));
  return performance.now() - start;
}"""


def write_pairs(root: Path) -> list[Row]:
    """Write full-size pairs with noise throughout, which makes their files as slow to decode as a photo's."""
    noise = np.random.default_rng(0).integers(0, 24, (HEIGHT // 2, WIDTH // 2, 3), np.uint8)
    noise = cv2.resize(noise, (WIDTH, HEIGHT))
    images = [cv2.add(make_scene(seed, WIDTH, HEIGHT), noise) for seed in range(DISTINCT_PAIR_COUNT)]
    dataset = add_pairs(root, images, suffix=".jpg")
    return [
        row._replace(moire=str(dataset.path(row.moire)), gt=str(dataset.path(row.gt)))
        for row in dataset.manifest.read_rows().values()
    ]


def make_flagged_dataset(root: Path, pairs: list[Row], row_count: int) -> Dataset:
    """Return a dataset in which every row is flagged, with a fault box and a distinct source in the slideshow log."""
    dataset, rng = Dataset(root), np.random.default_rng(0)
    dataset.sources_dir.mkdir(parents=True)
    log_writer = SlideshowLogWriter(dataset, SCREENS[0], is_reshoot=False)
    with dataset.manifest.edit() as rows:
        for index in range(row_count):
            x, y = int(rng.integers(WIDTH - 300)), int(rng.integers(HEIGHT - 300))
            is_displayable = index < DISPLAYABLE_ROW_COUNT
            row = pairs[index % len(pairs)]._replace(
                id=f"p{index:015x}",
                status="review",
                verdict="review",
                fault="misaligned" if is_displayable else "glare",
                fault_box=f"{x} {y} 300 300",
                reason="The pair is misaligned near the top left corner.",
                capture=f"/photos/IMG_{index:05d}.JPG",
                source=f"sources/{index:05d}.png",
                camera=CAMERAS[index % len(CAMERAS)],
                error_px=round(1 + 50 / (index + 1), 3),
                moire_strength=round(rng.gamma(4, 2), 1),
                inputs=f"i{index:015x}",
            )
            if is_displayable:
                record = GeometryRecord(error_map=rng.random((24, 32)).tolist(), max_error_point=(x, y))
                write_record(dataset, row.id, record)
            else:  # As in a real manifest, these cells are unique.
                files = {"moire": f"pairs/{row.id}_moire.jpg", "gt": f"pairs/{row.id}_gt.png"}
                row = row._replace(**files, pair_hash=f"h{index:015x}-h{index:015x}", source_hash=f"h{index:015x}")
            rows[row.id] = row
            dataset.path(row.source).touch()
            log_writer.start_display(row.source, (3840, 2160), (3840, 2160))
    (dataset.sources_dir / "never-photographed.png").touch()
    return dataset


@contextmanager
def start_review(dataset: Dataset, *options: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", "uhdm_tools", "review", "--dataset", str(dataset.root), *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def time_page_answers(tab: Page, answer_count: int, interval_seconds: float) -> list[float]:
    """Return the latency of each answer in milliseconds. Answers start at least `interval_seconds` apart."""
    latencies = []
    for _ in range(answer_count):
        tab.wait_for_function("document.body.dataset.state === 'pair'")
        tab.evaluate(_ARM_TIMER_SCRIPT)
        tab.keyboard.press("k")
        latencies.append(tab.evaluate("latency"))
        time.sleep(max(0, interval_seconds - latencies[-1] / 1000))
    return latencies


def format_latencies(latencies: list[float]) -> str:
    return f"median {statistics.median(latencies):.0f} ms, p95 {np.percentile(latencies, 95):.0f} ms"


def measure_page(dataset: Dataset, pairs: list[Row]) -> Iterator[Target]:
    with start_review(dataset, "--web", "--no-browser") as process, launch_chromium() as browser:
        tab = browser.new_page(viewport={"width": 1920, "height": 1080}, bypass_csp=True)
        tab.goto(Path(pairs[0].gt).parent.as_uri())
        baseline = [
            tab.evaluate(_DECODE_FILES_SCRIPT, [Path(row.moire).as_uri(), Path(row.gt).as_uri()]) for row in pairs
        ]
        assert process.stdout
        tab.goto(process.stdout.readline().split()[1].decode())
        tab.wait_for_selector("body[data-state=pair]")
        time.sleep(2)  # The time that a user spends on the first pair.
        paced = time_page_answers(tab, PACED_ANSWER_COUNT, PACED_INTERVAL_SECONDS)
        # By the second half, the prefetched pairs are exhausted.
        unpaced = time_page_answers(tab, UNPACED_ANSWER_COUNT, 0)[UNPACED_ANSWER_COUNT // 2 :]
    if len(dataset.kept()) != PACED_ANSWER_COUNT + UNPACED_ANSWER_COUNT:
        raise RuntimeError("Some answers were not saved.")
    ratio = statistics.median(baseline) / statistics.median(paced)
    is_met = bool(np.percentile(paced, 95) < 100)
    yield Target("Page, 5,000 rows: key to next pair, two answers a second", "100 ms", format_latencies(paced), is_met)
    yield Target("Page, answering as soon as it accepts a key", "", format_latencies(unpaced), True)
    yield Target("Baseline: Chromium decodes both files", "", f"{format_latencies(baseline)} ({ratio:.1f}x)", True)


def time_terminal_answers(dataset: Dataset) -> list[float]:
    """Return the milliseconds between prompts, with no pause in which the next preview could be rendered."""
    prompt_times = []
    with start_review(dataset) as process:
        assert process.stdin
        assert process.stdout
        for _ in range(TERMINAL_ANSWER_COUNT + 1):
            output = b""
            while not output.endswith(b"> "):
                output += os.read(process.stdout.fileno(), 1 << 16) or sys.exit("The review ended early.")
            prompt_times.append(time.perf_counter())
            os.write(process.stdin.fileno(), b"k\n")
    return list(1000 * np.diff(prompt_times))


def measure_terminal(dataset: Dataset) -> Iterator[Target]:
    label = f"{len(dataset.manifest.read_rows()):,} rows"
    command = [sys.executable, "-m", "uhdm_tools", "status", "--dataset", str(dataset.root)]
    durations = timeit.repeat(lambda: subprocess.run(command, check=True, capture_output=True), number=1, repeat=5)
    latencies = [1000 * seconds for seconds in durations]
    yield Target(f"`uhdm status`, {label}", "1 s", format_latencies(latencies), statistics.median(latencies) < 1000)
    latencies = time_terminal_answers(dataset)
    yield Target(f"Terminal, {label}: answer to next prompt", "1 s", format_latencies(latencies), max(latencies) < 1000)


def print_results(results: list[Target]) -> bool:
    """Print the comparisons, which have no target, and then the targets. Return whether all targets are met."""
    if comparisons := [(result.what, result.measured) for result in results if not result.target]:
        print_table(("what", "measured"), comparisons)
    return print_targets([result for result in results if result.target])


def main(parts: list[str]) -> bool:
    results: list[Target] = []
    with tempfile.TemporaryDirectory() as directory:
        pairs = write_pairs(Path(directory, "pairs"))
        if "page" in parts:
            results += measure_page(make_flagged_dataset(Path(directory, "page"), pairs, 5000), pairs)
        if "terminal" in parts:
            for row_count in (5000, 50_000):
                results += measure_terminal(make_flagged_dataset(Path(directory, str(row_count)), pairs, row_count))
    return print_results(results)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or ["page", "terminal"]))
