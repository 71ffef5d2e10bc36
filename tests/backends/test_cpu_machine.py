"""What the CPU backend learns about the machine."""

from exlkit.backends.cpu.machine import default_threads


def test_threads_follow_cores_and_quota(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    for cpu in range(8):
        topology = tmp_path / f"devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    assert default_threads(tmp_path) == 4
    (tmp_path / "fs/cgroup").mkdir(parents=True)
    (tmp_path / "fs/cgroup/cpu.max").write_text("200000 100000\n")
    assert default_threads(tmp_path) == 2


def test_threads_are_physical_cores_without_affinity_masks(monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 12 if logical else 6)
    assert default_threads() == 6
