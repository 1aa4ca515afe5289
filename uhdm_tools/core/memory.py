"""The memory that this process can still use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller name, which is empty in cgroup v2: the limit file, the usage file, and memory.stat's page cache keys.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def get_available_memory() -> int:
    """Return the available bytes, within any cgroup limit, such as a container's or a Slurm job's."""
    return min([psutil.virtual_memory().available, *_iter_cgroup_headroom()])


def _iter_cgroup_headroom() -> Iterator[int]:
    """Yield the unused bytes of each limited cgroup that contains this process. Page cache counts as unused."""
    if not _CGROUP_MEMBERSHIP.exists():
        return
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_name, usage_name, cache_keys = _CGROUP_FILES[controller]
        group = PurePosixPath(name.lstrip("/"))
        for directory in (_CGROUP_ROOT / controller / ancestor for ancestor in (group, *group.parents)):
            with suppress(OSError, ValueError):  # An unlimited group has no such file, or "max" in it.
                limit, usage = (int((directory / name).read_text()) for name in (limit_name, usage_name))
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                yield limit - usage + sum(int(statistics.get(key, 0)) for key in cache_keys)
