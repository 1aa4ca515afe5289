"""The journal of generated files, including the forms that release 0.1.0 wrote."""

from uhdm_tools.dataset.journal import Journal, JournalEntry


def test_version1_export_journal_is_read_and_appended_after_a_truncated_line(tmp_path):
    (tmp_path / ".uhdm-export-1.jsonl").write_text('["a.png", "d1", "h1 (96, 64) False"]\n["b.png", "d')
    journal = Journal(tmp_path, "export")
    journal.append_entry("a.png", JournalEntry("d2", "h2"))
    assert journal.read_entries() == {"a.png": [("d1", "h1 (96, 64) False"), ("d2", "h2")]}


def test_version1_links_file_is_read_and_migrated(tmp_path):
    (tmp_path / ".links.json").write_text('{"format_version": 1, "links": {"test/0_gt.png": ["../pairs/a.png", "h1"]}}')
    journal = Journal(tmp_path, "links")
    entry = JournalEntry(digest="h1", provenance="../pairs/a.png")
    assert journal.read_entries() == {"test/0_gt.png": [entry]}
    journal.rewrite_entries({"val/0_gt.png": entry})
    assert journal.read_entries() == {"val/0_gt.png": [entry]}
    assert list(tmp_path.iterdir()) == [journal.path]


def test_names_outside_the_directory_are_ignored(tmp_path):
    journal = Journal(tmp_path / "out", "export")
    names = ["../a.png", "train/../../a.png", str(tmp_path / "a.png"), "train/a.png"]
    journal.rewrite_entries(dict.fromkeys(names, JournalEntry("d", "")))
    assert list(journal.read_entries()) == ["train/a.png"]
