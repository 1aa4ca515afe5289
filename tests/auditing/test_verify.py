"""`uhdm verify`."""

import json

from tests.support.synthetic_datasets import make_scene, make_split_dataset, update_row
from uhdm_tools.imaging.write import write_image


def test_verify_reports_each_kind_of_problem_and_modifies_no_row(tmp_path, uhdm):
    def read_problems():
        result = json.loads(uhdm("verify", "--dataset", dataset.root, "--json", ok=False).stdout)
        assert list(result) == ["pairs", "problems", "notes"]
        assert {tuple(problem) for problem in result["problems"]} == {("kind", "where", "detail", "remedy")}
        return {(problem["kind"], problem["where"]) for problem in result["problems"]}

    dataset = make_split_dataset(tmp_path)
    assert "every file is intact" in uhdm("verify", "--dataset", dataset.root).stdout
    rows = dataset.kept("train")
    test_row = dataset.kept("test")[0]
    dataset.path(rows[0].gt).unlink()
    dataset.path(rows[1].moire).write_bytes(dataset.path(rows[1].moire).read_bytes()[:900])
    write_image(dataset.path(rows[2].gt), make_scene(50, 96, 64))
    write_image(dataset.path(rows[4].source), make_scene(51, 96, 64))
    update_row(dataset, rows[3], width=95)
    update_row(dataset, test_row, split="train")
    manifest_content = dataset.manifest.path.read_bytes()
    link_names = [f"{test_row.number:04d}_{path.rpartition('_')[2]}" for path in (test_row.moire, test_row.gt)]
    file_problems = {
        ("missing", rows[0].gt),
        ("damaged", rows[1].moire),
        *(("mismatched", path) for path in (rows[2].gt, rows[3].moire, rows[3].gt, rows[4].source)),
    }
    split_problems = {
        ("leak", f"{test_row.source} (train) and {test_row.source} (test)"),
        *(("link", f"{split}/{name}") for split in ("train", "test") for name in link_names),
    }
    assert read_problems() == file_problems | split_problems
    assert uhdm("verify", "--dataset", dataset.root, ok=False).stdout.count("Fix: ") == 5
    assert dataset.manifest.path.read_bytes() == manifest_content
    uhdm("split", "--dataset", dataset.root)
    assert read_problems() == file_problems
