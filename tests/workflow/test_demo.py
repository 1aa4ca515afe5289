"""`uhdm demo`."""

from pathlib import Path

from uhdm_tools import Dataset, DemoSettings, run_demo
from uhdm_tools.capture.simulate.truth import read_truths
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.workflow.demo.comparison_image import write_comparison_image


def test_demo_flags_exactly_its_injected_faults_and_is_repeatable(tmp_path):
    settings = DemoSettings(out=tmp_path, pages=8, steps=2)
    summary = run_demo(settings)

    dataset = Dataset.open(summary.dataset)
    flagged = {Path(row.capture).name for row in dataset.manifest.read_rows().values() if row.status != "keep"}
    faulty = {Path(annotation.photo).name for annotation in read_truths(dataset.root / "photos") if annotation.fault}
    assert len(faulty) == 2
    assert flagged == faulty

    (test_row,) = dataset.kept("test")
    (restored_path,) = (tmp_path / "restored").glob("*.png")
    expected_path = tmp_path / "expected.png"
    write_comparison_image(expected_path, dataset.path(test_row.moire), dataset.path(test_row.gt), restored_path)
    assert (read_photo(summary.comparison_image) == read_photo(expected_path)).all()

    summary.comparison_image.unlink()
    assert run_demo(settings).comparison_image.read_bytes() == expected_path.read_bytes()


def test_demo_rejects_a_nonempty_output_directory(uhdm, tmp_path):
    (tmp_path / "result.png").write_text("user data")
    assert "is not empty" in uhdm("demo", "--out", tmp_path, ok=False).output
    assert (tmp_path / "result.png").read_text() == "user data"
