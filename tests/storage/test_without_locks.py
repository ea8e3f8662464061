"""A file system that has no flock, as Lustre and some FUSE mounts may not."""

import errno
import fcntl
import os
import socket

import pyarrow.json
import pyarrow.parquet
import pytest
from filelock import SoftFileLock
from projects import assert_identical


@pytest.mark.parametrize(("refusal", "data"), [(errno.ENOSYS, "data.jsonl"), (errno.ENOLCK, "data.parquet")])
def test_a_job_that_died_on_another_machine_leaves_nothing_in_the_way(project, capsys, monkeypatch, refusal, data):
    pyarrow.parquet.write_table(pyarrow.json.read_json("data.jsonl"), "data.parquet")
    settings = f"data.path={data}", "steps=1"
    expected = project.train("with_locks", *settings)

    with SoftFileLock("marker"):
        marker = (project.folder / "marker").read_text()
    assert socket.gethostname() in marker
    (project.folder / "run").mkdir()
    (cache_lock,) = project.folder.glob("cache/gspo_trainer/*/lock")
    for lock in (project.folder / "run" / ".lock", cache_lock):
        lock.write_text(marker.replace(socket.gethostname(), "elsewhere"))

    def flock(*_):
        raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert_identical(project.train("run", *settings), expected)
    said = " ".join("".join(capsys.readouterr()).split())
    assert said.count("nothing stops a second run") == said.count("set HF_DATASETS_CACHE to a local folder") == 1
