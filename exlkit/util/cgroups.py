"""Finds the Linux control groups whose limits hold for this process."""

import os
from pathlib import Path


def own_groups(controller: str, root: Path) -> list[Path]:
    """Return the folder of each group that holds this process, and of every group above those.

    They may be of cgroup v1 or v2, whose files have different names. Some may not exist, since a
    container can see the host's name for a group that it has mounted at the top.
    """
    folders = []
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        # v2 names no controllers, and has one tree for all of them.
        if not controllers:
            tree = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = Path(name.lstrip("/"))
        folders += [tree / path for path in (group, *group.parents)]
    return folders


def read_system_file(path: Path) -> str:
    """Return the text of a small file under /proc or /sys, or nothing if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
