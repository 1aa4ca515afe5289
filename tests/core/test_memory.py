"""Available memory under cgroup limits, on a mock cgroup file system."""

import pytest

from uhdm_tools.core import memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step\n",
            {
                "job/step/memory.max": "max\n",
                "job/memory.max": "9000\n",
                "job/memory.current": "5000\n",
                "job/memory.stat": "anon 4000\nactive_file 300\ninactive_file 700\n",
            },
        ),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            {
                "memory/memory.limit_in_bytes": "9000\n",
                "memory/memory.usage_in_bytes": "5000\n",
                "memory/memory.stat": "total_active_file 300\ntotal_inactive_file 700\n",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limit_bounds_available_memory(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert memory.get_available_memory() == 5000
