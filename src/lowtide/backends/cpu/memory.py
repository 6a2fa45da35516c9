"""How much of the host's memory this process can still take."""

from pathlib import Path

import psutil

_CGROUP_FILES = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def free_bytes() -> int:
    """The least of what the machine and the containers around this process have left."""
    return min(psutil.virtual_memory().available, *_container_room())


def _container_room() -> list[int]:
    """The bytes left in each cgroup around this process, counting inactive page cache as free."""
    rooms = [2**63]
    try:
        groups = [line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().split()]
    except (OSError, IndexError):
        return rooms
    nested = {folder for group in groups for folder in (Path(group), *Path(group).parents)}
    for mount, limit, usage, cache in _CGROUP_FILES:
        for folder in (Path(mount + str(group)) for group in nested):
            try:
                stats = dict(
                    line.split() for line in (folder / "memory.stat").read_text().splitlines()
                )
                used = int((folder / usage).read_text()) - int(stats.get(cache, 0))
                rooms.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # No such group, or "max".
                continue
    return rooms
