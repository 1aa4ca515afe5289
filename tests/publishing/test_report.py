"""`uhdm report`: the dataset card and the PDF datasheet."""

import pypdfium2
from PIL import ExifTags, Image

from tests.support.synthetic_datasets import update_row


def test_report_matches_the_manifest_and_escapes_user_text(dataset, uhdm):
    rows = dataset.kept("train")
    update_row(dataset, rows[0], camera='<img src="x"/> | *A&B* 小米')
    update_row(dataset, rows[1], status="drop", fault="glare", content="document", reason=f"See {dataset.root}.")
    (dataset.sources_dir / "credits.csv").write_text(
        "\ufeffSource;Author;License\r\nS00000.png;=Ann;CC0\r\nsources;Bo;CC BY 4.0\r\n", encoding="utf-8"
    )
    output = uhdm("report", "--dataset", dataset.root, "--license", "cc-by-4.0", "--name", "A: <b>").stdout
    assert "uhdm export huggingface" in output.splitlines()[-1]
    report_directory = dataset.root / "report"
    card = (report_directory / "README.md").read_text(encoding="utf-8")
    for expected in (
        'pretty_name: "A: <b>"',
        "| A: &lt;b&gt; (this dataset) | 96 × 64 | 9 | 100% photo |",
        "| UHDM | 4328 × 3248 | 5,000 |",
        r'| &lt;img src="x"/&gt; \| \*A&amp;B\* 小米 |',
        "| Reason | Photo | Document | All |",
        "| glare | 0 | 1 | 1 |",
        "| Pairs | 5 (56%) | 2 (22%) | 2 (22%) |",
        "| Distinct sources | 3 | 1 | 1 |",
        "Leakage check passed",
        "| Bo | CC BY 4.0 |  | 4 |",
    ):
        assert expected in card
    assert b"s00000.png,'=Ann,CC0" in (report_directory / "credits.csv").read_bytes()
    pages = pypdfium2.PdfDocument((report_directory / "datasheet.pdf").read_bytes())
    pdf_text = "".join(page.get_textpage().get_text_range() for page in pages)
    for expected in ('<img src="x"/> | *A&B*', "A: <b>", "Leakage check passed"):
        assert expected in pdf_text
    assert str(dataset.root) not in card + pdf_text


def test_dataset_card_reports_leakage_realignment_and_simulation(dataset, uhdm, no_figures, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = "uhdm simulate"
    photo_path = tmp_path / "photo.jpg"
    Image.new("RGB", (30, 40)).save(photo_path, exif=exif)
    row = dataset.kept("test")[0]._replace(camera="Z", capture=photo_path.as_posix())
    update_row(dataset, row, split="train", realigned="yes", gt_detail="screen 1920x1080")
    assert "1 source in more than one split" in uhdm("report", "--dataset", dataset.root).stdout
    card = (dataset.root / "report/README.md").read_text(encoding="utf-8")
    device_row = f"| Z | 40 × 30 | {row.screen} | 1920 × 1080 | 1 |"
    for expected in ("Leakage check failed", "not comparable", "| no, simulated |", device_row):
        assert expected in card
