"""Reads back what wandb wrote offline."""

import json
import os
import socket
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER, WHOLE, LAST = 32768, 7, 1, 4


@pytest.fixture(autouse=True)
def no_wandb_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with socket.socket() as dead:  # it holds a port, and never listens
        dead.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{dead.getsockname()[1]}")
        yield


def records(file, kind):
    """The file is a LevelDB log: blocks of 32 KB, in which a record is one chunk or several."""
    data, found, pending = file.read_bytes(), [], b""
    for start in range(0, len(data), BLOCK):
        block, at = data[start : start + BLOCK], 0 if start else HEADER
        while at + HEADER <= len(block):
            _, size, part = struct.unpack_from("<IHB", block, at)
            pending += block[at + HEADER : at + HEADER + size]
            at += HEADER + size
            if part in (WHOLE, LAST):
                found.append(Record.FromString(pending))
                pending = b""
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def history(file):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in records(file, "history")
    ]


def test_a_resumed_run_keeps_its_id_and_logs_every_row_once(project):
    for steps in (2, 3):
        run = project.train("run", "wandb.project=tests", "wandb.mode=offline", f"steps={steps}")
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and len({record.run_id for file in files for record in records(file, "run")}) == 1
    logged = [row for file in files for row in history(file)]
    for row, expected in zip(logged, run.metrics, strict=True):
        assert all(row.get(name) == value for name, value in expected.items())
    tables = [json.loads(path.read_text()) for path in run.path.glob("wandb/offline-*/files/media/table/samples*")]
    completions = [row[table["columns"].index("completion")] for table in tables for row in table["data"]]
    assert sorted(completions) == sorted(row["completion"] for row in run.samples)


def test_a_missing_key_costs_nothing_but_a_warning(project, capsys):
    run = project.train("run", "wandb.project=tests", "steps=1")
    assert "wandb is logging offline" in capsys.readouterr().out
    (file,) = run.path.glob("wandb/offline-run-*/*.wandb")
    assert [row["step"] for row in history(file)] == [0, 1]
