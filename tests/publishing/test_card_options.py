"""The card's remembered options, license identifiers, the test digest, and `export paired`."""

import numpy as np
import pytest

from uhdm_tools.core.errors import UserError
from uhdm_tools.dataset.publications import delete_report_samples, list_exports
from uhdm_tools.imaging.read import read_photo
from uhdm_tools.publishing.export_paired import export_paired
from uhdm_tools.publishing.report import write_report
from uhdm_tools.publishing.settings import PairedExportSettings, ReportSettings
from uhdm_tools.splitting.versions import read_split_version


@pytest.mark.parametrize(
    ("text", "expected"), [("CC-BY-4.0", "cc-by-4.0"), ("CC BY-NC 4.0", "cc-by-nc-4.0"), ("CC0", "cc0-1.0")]
)
def test_license_is_normalized(text, expected):
    assert ReportSettings(license=text).license == expected


def test_unknown_license_is_rejected_with_suggestions():
    with pytest.raises(UserError, match=r"'cc-by-4'.*cc-by-4\.0"):
        ReportSettings(license="cc-by-4")


def test_card_options_are_remembered_until_replaced(dataset, tmp_path, no_figures):
    def export_card(**options):
        export_paired(PairedExportSettings(dataset=dataset.root, out=tmp_path / "out", **options))
        return (tmp_path / "out/README.md").read_text()

    (tmp_path / "authors.csv").write_text("source,author\nsources,The lab\n")
    card = export_card(name="Lab set", license="MIT", credits=tmp_path / "authors.csv")
    assert all(text in card for text in ('pretty_name: "Lab set"', 'license: "mit"', "The lab"))
    assert export_card() == card
    card = export_card(license="")
    assert "Lab set" in card
    assert "license:" not in card


def test_paired_export_is_lossless_and_freezes_the_test_split(dataset, tmp_path, no_figures):
    output_path = tmp_path / "out"
    summary = export_paired(PairedExportSettings(dataset=dataset.root, out=output_path))
    assert summary.counts == {"train": 6, "val": 2, "test": 2}
    for row in dataset.kept():
        name = f"{row.number:04d}.png"
        assert f"{name} (64,96,3)\n" in (output_path / row.split / "meta_info.txt").read_text()
        for directory, path in (("lq", row.moire), ("gt", row.gt)):
            exported = read_photo(output_path / row.split / directory / name)
            np.testing.assert_array_equal(exported, read_photo(dataset.path(path)))
    assert f'test_digest: "{summary.test_digest}"' in (output_path / "README.md").read_text()
    assert read_split_version(dataset).frozen_digest == summary.test_digest
    assert list_exports(dataset) == [output_path]


def test_samples_are_deleted_from_a_report_outside_the_dataset(dataset, tmp_path):
    write_report(ReportSettings(dataset=dataset.root, out=tmp_path / "report"))
    assert [path.name for path in delete_report_samples(dataset)] == ["samples.jpg", "datasheet.pdf"]
    assert [path.name for path in tmp_path.glob("report/**/*") if path.suffix in (".jpg", ".pdf")] == []
