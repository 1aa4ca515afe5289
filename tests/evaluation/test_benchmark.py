"""`uhdm benchmark`."""

import csv
import json
import shutil
import subprocess
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image
from torch import nn

from tests.support.models import write_seeded_alexnet
from tests.support.synthetic_datasets import add_moire, make_scene
from uhdm_tools import BenchmarkSettings, EvalSettings, UserError, evaluate, run_benchmark
from uhdm_tools.evaluation import benchmark, published
from uhdm_tools.evaluation.figures import find_moire_region
from uhdm_tools.imaging.write import write_image
from uhdm_tools.models.catalog import build_model
from uhdm_tools.models.checkpoint import save_checkpoint

MARKUP_NAME = r"=A|B_$x^2$ & 5% {\bf *[é]*} <b>--#~λ"
USER_CODE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, images):
        return images + {} * self.offset
"""


@pytest.fixture
def without_figures(monkeypatch):
    """Drawing takes most of a small benchmark's time."""
    for name in ("plot_crops", "plot_quality_against_cost", "encode_figure"):
        monkeypatch.setattr(benchmark, name, Mock(return_value=b""))


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_tables_and_figures_have_the_scores_of_eval(uhdm, dataset, output_directory, tmp_path):
    checkpoint, out = tmp_path / "lr=0.1.pt", tmp_path / "out"
    save_checkpoint(checkpoint, build_model("esdnet-tiny"))
    options = {"dataset": dataset.root, "alexnet_weights": write_seeded_alexnet(tmp_path / "alexnet.pth")}
    uhdm(
        *("benchmark", "--dataset", dataset.root, "--alexnet-weights", options["alexnet_weights"], "--out", out),
        *("--method", f"Tiny={checkpoint}", "--method", f"{MARKUP_NAME}={output_directory}"),
    )
    expected = evaluate(EvalSettings(**options, checkpoint=checkpoint, against=output_directory)).as_json()
    rows = {(row["method"], row["camera"]): row for row in read_csv_rows(out / "table.csv")}
    for name, role in (("Input", "input"), ("Tiny", "output"), (f"'{MARKUP_NAME}", "against")):
        for camera, means in {"": expected, **expected["by"]["camera"]}.items():
            for metric in ("psnr", "ssim", "lpips"):
                actual = [float(rows[name, camera][metric + suffix]) for suffix in ("", "_low", "_high")]
                assert actual == pytest.approx([means[role][metric], *means["intervals"][role][metric]], abs=1e-6)
    assert rows["Tiny", ""]["parameters"] == "415684"
    assert all(float(rows["Tiny", ""][name]) > 0 for name in ("macs", "latency_seconds", "peak_bytes"))
    assert {row["source"] for row in rows.values()} == {"measured"}
    assert f"'{MARKUP_NAME}_psnr" in read_csv_rows(out / "per_pair.csv")[0]

    markdown, latex = ((out / name).read_text(encoding="utf-8") for name in ("table.md", "table.tex"))
    assert r"| =A\|B\_\$x^2\$ &amp; 5% {\\bf \*\[é\]\*} &lt;b&gt;--#\~λ | **48.131 ± 0.000** |" in markdown
    assert r"=A\textbar{}B\_\$x\textasciicircum{}2\$ \& 5\% \{\textbackslash{}bf {*}{[}é]{*}\} " in latex
    assert all("iPhone XR" in text for text in (markdown, latex))
    for stem in ("crops", "quality_cost"):
        assert np.ptp(Image.open(out / f"{stem}.png")) > 0
        assert (out / f"{stem}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(dataset, output_directory, tmp_path, without_figures):
    methods = {MARKUP_NAME: output_directory, "[1] FHDe²Net `'\"": output_directory}
    run_benchmark(BenchmarkSettings(dataset=dataset.root, method=methods, out=tmp_path))
    document = r"\documentclass{article}\usepackage{graphicx}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"")
    assert result.returncode == 0, result.stdout.decode(errors="replace")


def test_networks_with_the_same_name_and_tensors_must_be_assigned(uhdm, dataset, tmp_path, without_figures):
    sources = {name: f"{tmp_path / name}.py:Net" for name in ("identity", "brighter")}
    arguments = ["benchmark", "--dataset", dataset.root, "--out", tmp_path / "out", "--json"]
    for gain, (name, source) in enumerate(sources.items()):
        (tmp_path / f"{name}.py").write_text(USER_CODE.format(gain))
        save_checkpoint(tmp_path / f"{name}.pt", build_model(source))
        arguments += ["--method", f"{name}={tmp_path / name}.pt"]
    assert "add --model" in uhdm(*arguments, ok=False).output
    assert "assign one" in uhdm(*arguments, *(f"--model={source}" for source in sources.values()), ok=False).output
    result = json.loads(uhdm(*arguments, *(f"--model={name}={source}" for name, source in sources.items())).stdout)
    psnr = {name: method["scores"]["psnr"]["mean"] for name, method in result["methods"].items()}
    assert psnr["identity"] == pytest.approx(psnr["input"])
    assert result["methods"]["brighter"]["minus_first"]["psnr"]["mean"] == pytest.approx(
        psnr["brighter"] - psnr["input"]
    )
    assert psnr["brighter"] < psnr["input"] - 1
    assert "lpips" in result["missing"]


def test_each_checkpoint_selects_its_own_network(dataset, tmp_path, without_figures):
    models = []
    for name in ("First", "Second"):
        (tmp_path / f"{name}.py").write_text(USER_CODE.format(1).replace("Net", name))
        models.append(f"{tmp_path / name}.py:{name}")
        save_checkpoint(tmp_path / f"{name}.pt", build_model(models[-1]))
    methods = {"b": tmp_path / "Second.pt", "a": tmp_path / "First.pt", "instance": nn.Conv2d(3, 3, 1)}
    summary = run_benchmark(BenchmarkSettings(dataset=dataset.root, method=methods, model=models, out=tmp_path / "out"))
    assert [text.rpartition("(")[2] for text in summary.scores.methods.values()] == [
        f"{name}, fp32)" for name in ("Second", "First", "Conv2d")
    ]


def test_rerun_replaces_only_unmodified_files(dataset, output_directory, tmp_path, without_figures):
    settings = BenchmarkSettings(dataset=dataset.root, method=f"a={output_directory}", out=tmp_path / "out")
    run_benchmark(settings)
    run_benchmark(settings)
    (tmp_path / "out/table.tex").write_text("edited")
    with pytest.raises(UserError, match=r"table\.tex was modified"):
        run_benchmark(settings)
    assert (tmp_path / "out/table.tex").read_text() == "edited"


def test_invalid_arguments_name_the_value(uhdm, dataset, output_directory, tmp_path):
    method = f"a={output_directory}"
    for arguments, message in (
        (["--method", "last.pt"], "'last.pt': write NAME=PATH"),
        (["--method", method, "--method", method], "Two methods are named 'a'"),
        (["--method", f"Input={output_directory}"], "cannot be named 'Input'"),
        (["--method", "a=absent"], "absent, which does not exist"),
        (["--method", method, "--sample", "absent"], "--sample absent matches 0"),
        (["--method", method, "--model", "a=net.py:Net"], "net.py:Net is not the network of any checkpoint"),
    ):
        assert (
            message
            in uhdm("benchmark", "--dataset", dataset.root, "--out", tmp_path / "out", *arguments, ok=False).output
        )
    assert not (tmp_path / "out").exists()


def test_published_scores_need_the_published_set_and_protocol(tmp_path, monkeypatch, without_figures):
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = "Phone"
    for index in range(2):
        ground_truth = make_scene(index, 48, 32)
        write_image(tmp_path / f"set/test/target/tar_0000{index}.png", ground_truth)
        write_image(tmp_path / f"outputs/src_0000{index}.png", ground_truth)
        (tmp_path / "set/test/source").mkdir(exist_ok=True)
        Image.fromarray(add_moire(ground_truth)).save(tmp_path / f"set/test/source/src_0000{index}.png", exif=exif)

    def run(**settings):
        methods = {"ESDNet": tmp_path / "outputs"}
        return run_benchmark(
            BenchmarkSettings(dataset=tmp_path / "set", method=methods, out=tmp_path / "out", **settings)
        )

    assert "not the 2,019 test pairs of FHDMi" in str(run())
    monkeypatch.setitem(published._PAIR_COUNTS, "fhdmi", 2)
    summary = run()
    assert not summary.published
    assert "but 17.974 was published" in str(summary)
    assert list(summary.scores.group_by("camera")) == ["Phone"]

    input_scores = tuple(summary.scores.compute_mean("input", metric).mean for metric in ("psnr", "ssim"))
    monkeypatch.setitem(published._SCORES["fhdmi"], "Input", input_scores)
    assert not run(protocol="uhdm").published
    run()
    assert "| ESDNet (published) | 24.500 | 0.8351 | 0.1354 | 5.934 |" in (tmp_path / "out/table.md").read_text("utf-8")
    sources = [row["source"] for row in read_csv_rows(tmp_path / "out/table.csv") if row["method"] == "ESDNet"]
    assert sources == ["measured", "measured", "published: Yu et al., ECCV 2022"]


def test_crop_contains_the_moire():
    ground_truth = make_scene(0, 300, 200) // 2
    photo = ground_truth + 30
    photo[120:160, 200:240] += (20 + 20 * np.sin(np.arange(40))).astype(np.uint8)[:, None]
    assert find_moire_region(photo, ground_truth) == pytest.approx((200, 120, 40, 40), abs=6)
