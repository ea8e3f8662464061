"""A rank's share of the host's memory, under made-up cgroup files."""

import psutil
import pytest

from gspo_trainer.runtime.host_memory import host_bytes_per_rank


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8000}),
        ("0::/", {"memory.max": 8000}),
        ("5:cpu,cpuacct:/a\n4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 8000}),
    ],
    ids=["Slurm", "a container", "version 1"],
)
def test_the_ranks_of_a_machine_share_the_tightest_limit(tmp_path, monkeypatch, listing, files):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert 8000 < host_bytes_per_rank(tmp_path) <= psutil.virtual_memory().total / 4
    for name, text in {"../../../proc/self/cgroup": listing, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert host_bytes_per_rank(tmp_path) == 2000
