"""TOML recipes."""

import os
from pathlib import Path

import pytest

from uhdm_tools import UserError
from uhdm_tools.models.catalog import VARIANTS
from uhdm_tools.workflow.recipe import read_recipe

PIPELINES = Path(__file__).parents[2] / "pipelines"


@pytest.mark.parametrize("recipe", sorted(PIPELINES.glob("*.toml")), ids=lambda path: path.name)
def test_bundled_recipe_is_valid_with_bom_and_crlf(recipe, tmp_path):
    (tmp_path / "a.toml").write_text(recipe.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert read_recipe(tmp_path / "a.toml") == read_recipe(recipe)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nepoch = 3", "did you mean 'epochs'"),
        ("[trian]", "did you mean 'train'"),
        ("[align]", "captures is missing"),
        ("[train]\nlearning_rate = 0,1", "line 5"),
        ("[train]\nmodel = “esdnet”", "'model = “esdnet”'"),
        ("[train]\nsteps\u00a0= 3", r"'steps\xa0= 3'"),
        ("[train]\n[train]", "twice"),
        ('[train]\nout = "C:\\Users\\me"', "line 5"),
        ('[train]\nout = "D:\\new\\test"', "single quotes"),
        ('[restore]\ninputs = ["D:\\new"]\ncheckpoint = "a"\nout = "b"', "single quotes"),
        ("[export.onxx]", "did you mean 'export.onnx'"),
        ('[train]\nsteps = "many"', "[train]: --steps must be an integer"),
        ("[[train]]\n[[train]]\nepoch = 3", "[[train]] number 2: there is no setting 'epoch'"),
        ('[[train]]\nout = "a"\n[[train]]\nout = "a"', "out is a, as in train-1"),
        ("[defaults.trian]\nsteps = 3\n[train]", "did you mean 'train'"),
    ],
)
def test_invalid_recipe_runs_no_stage(uhdm, tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    Path("a.toml").write_text(f"[documents]\ncount = 1\n\n{text}\n", encoding="utf-8")
    assert message in uhdm("run", "a.toml", ok=False).output
    assert os.listdir() == ["a.toml"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs = 3\n[train]", "move it to its stage"),
        ('dataset = "D:\\new"\n[train]', "single quotes"),
        ("{\\rtf1\\ansi\n[train]}", "rtf1"),
    ],
)
def test_error_before_the_first_table_is_reported(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_recipe(tmp_path / "a.toml")


def test_stages_run_in_order_on_one_dataset(uhdm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documents = '[documents]\ncount = 1\nmasters = false\nscreen-size = "320x180"\nkinds = ["slide"]'
    simulate = '[simulate]\nsources = "d/sources"\nout = "p"\nscale = 0.1'
    Path("a.toml").write_text(f'dataset = "d"\n{documents}\n{simulate}\n')
    assert "Ran documents, simulate" in uhdm("run", "a.toml").output
    assert len(list(Path("p").rglob("*.jpg"))) == 1


def test_array_of_tables_runs_each_table_from_the_start_stage(uhdm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    defaults = '[defaults.documents]\ncount = 1\nmasters = false\nscreen_size = "320x180"\nkinds = ["slide"]'
    Path("a.toml").write_text(defaults + "".join(f'\n[[documents]]\ndataset = "{name}"' for name in "abc"))
    assert "Ran documents-2, documents-3 " in uhdm("run", "a.toml", "--start", "documents-2").output
    assert sorted(path.parts[0] for path in Path().glob("*/sources/**/*.png")) == ["b", "c"]
    assert "documents-1" in uhdm("run", "a.toml", "--start", "documents", "--check-only").output


def test_override_takes_precedence_over_table_and_defaults(tmp_path):
    path = tmp_path / "a.toml"
    path.write_text(
        "[defaults.train]\ncrop = 64\nlearning-rate = 1\n[[train]]\n[[train]]\ncrop = 32\nlearning_rate = 2"
    )
    stages = read_recipe(path, overrides=["train.learning-rate=1e-3"])
    assert [(settings.crop, settings.learning_rate) for settings in stages.values()] == [(64, 1e-3), (32, 1e-3)]
    for override, message in (
        ("steps=3", "STAGE.KEY=VALUE"),
        ("eval.split=val", "no stage"),
        ("train.step=3", "steps"),
    ):
        with pytest.raises(UserError, match=message):
            read_recipe(path, overrides=[override])


@pytest.mark.parametrize("name", ["table2", "ablation", "table10"])
def test_paper_recipe_benchmarks_every_network_that_it_trains(name):
    *trainings, benchmark = read_recipe(PIPELINES / f"{name}.toml").values()
    assert list(benchmark.parse_methods().values()) == [training.out / "last.pt" for training in trainings]
    assert {training.model for training in trainings} <= VARIANTS.keys()
