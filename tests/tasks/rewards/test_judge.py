"""`judge` against `transformers serve`, and against a scripted server for what a real one rarely does."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import torch
from reward_setup import CONTEXT, group, ours, running, scores, totals

from gspo_trainer.cli.commands import train_command
from gspo_trainer.errors import UserError
from gspo_trainer.tasks.data.columns import BadRow
from gspo_trainer.tasks.rewards.judge import read_verdict

KEY = "key-for-this-test-only"


def judge(port, **args):
    address = f"http://127.0.0.1:{port}/v1"
    defaults = {"base_url": address, "model": "m", "template": "{completion}", "api_key_env": "TEST_JUDGE_KEY"}
    return {"fn": "judge", "args": defaults | args}


def save_trained_judge(folder, verdicts):
    """A tiny model that has learnt these verdicts by heart."""
    tokenizer, model = tiny.tokenizer(), tiny.model()
    texts = [f"<s>user: {question}\nassistant: {verdict}</s>" for question, verdict in verdicts.items()]
    ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def test_a_real_server_gives_the_scores(tmp_path):
    folder, log = str(tmp_path / "model"), tmp_path / "server.log"
    save_trained_judge(folder, {"good": "score: 9", "poor": "score: 2", "what": "no idea"})
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command + address, env=environment, stdout=output, stderr=output)
    try:
        give_up = time.monotonic() + 300
        while not listening(port):
            assert server.poll() is None and time.monotonic() < give_up, log.read_text()
            time.sleep(0.2)
        with running(judge(port, model=folder, request={"max_tokens": 20})) as scorer:
            found = scores(scorer, group(["good", "poor"]), group(["what", "good"]))
    finally:
        server.kill()
        server.wait()
    assert [score.total for score in found] == [0.9, 0.2, None, 0.9], (found, log.read_text())
    assert "holds no score" in found[2].unscored_because


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"authorization": self.headers["Authorization"]})
        status, reply = self.server.respond(request["messages"][0]["content"])
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (("Content-Type", "application/json"), ("Content-Length", len(body)), ("Retry-After-Ms", 1)):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def verdict(text, finish_reason="stop"):
    return 200, {"choices": [{"index": 0, "finish_reason": finish_reason, "message": {"content": text}}]}


@pytest.fixture
def server(monkeypatch):
    """Its verdict is the question, until a test sets `respond`."""
    monkeypatch.setenv("TEST_JUDGE_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.respond = [], verdict
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_request_holds_the_filled_template_the_options_and_the_key(server):
    server.respond = lambda _: verdict("Score: 4")
    args = {"template": "{prompt}|{completion}|{answer}|{max_score}", "max_score": 5, "request": {"max_tokens": 9}}
    chat = [{"role": "user", "content": "why?"}]
    assert totals(judge(server.server_port, **args), group(["{answer}"], chat, answer=7)) == [0.8]
    (request,) = server.requests
    assert request["messages"] == [{"role": "user", "content": "user: why?|{answer}|7|5"}]
    assert (request["model"], request["max_tokens"], request["authorization"]) == ("m", 9, f"Bearer {KEY}")


def test_the_key_never_reaches_the_run_folder(server, project, capsys):
    server.respond = lambda question: verdict(f"Score: {len(question) % 10}")
    config = {"defaults": ["config"], "steps": 1, "rewards": judge(server.server_port)}
    (project.folder / "judged.yaml").write_text(json.dumps(config | {"wandb": {"project": "p", "mode": "offline"}}))
    train_command(["judged.yaml", "output_dir=run"])
    assert {request["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
    written = [path.read_bytes() for path in (project.folder / "run").rglob("*") if path.is_file()]
    assert any(b"TEST_JUDGE_KEY" in content for content in written)
    assert not any(KEY.encode() in content for content in written) and KEY not in str(capsys.readouterr())


@pytest.mark.parametrize(("retries", "total"), [(2, 0.7), (1, None)])
def test_busy_and_failing_servers_are_retried(server, retries, total):
    replies = iter([(429, {}), (503, {}), verdict("7")])
    server.respond = lambda _: next(replies)
    assert totals(judge(server.server_port, retries=retries), group("a")) == [total]
    assert len(server.requests) == retries + 1


def test_concurrency_is_used_and_bounded_and_order_is_kept(server):
    three, active, counts = threading.Barrier(3, timeout=30), [], []

    def respond(question):
        active.append(question)
        three.wait()
        time.sleep(0.05)  # room for a fourth to arrive, if one could
        counts.append(len(active))
        active.remove(question)
        return verdict(question)

    server.respond = respond
    with running(judge(server.server_port, concurrency=3, retries=0)) as scorer:
        for _ in range(2):
            assert [score.total for score in scores(scorer, group("123456"))] == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    assert max(counts) == 3


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_key_stops_the_run_without_showing_it(server, status):
    server.respond = lambda _: (status, {"error": {"message": f"bad key {KEY}"}})
    with pytest.raises(UserError, match=rf"refused the key in \$TEST_JUDGE_KEY \(HTTP {status}\)") as caught:
        totals(judge(server.server_port), group("ab"))
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((400, {"error": {"message": f"no such model for {KEY}"}}), "no such model for [key]"),
        ((200, b"<html>a proxy's page</html>"), "failed"),
        ((200, {"choices": []}), "not a chat completion"),
        (verdict(None), "holds no score"),
        (verdict("Score: 11"), "holds no score from 0 to 10"),
        (verdict("It makes 3 mistakes, so", "length"), "cut off"),
    ],
)
def test_a_failure_leaves_the_response_unscored_and_says_why_without_the_key(server, reply, reason):
    server.respond = lambda _: reply
    with running([judge(server.server_port), ours("value")]) as scorer:
        scored = scorer.score([group("1")], CONTEXT, training=True)
        with pytest.raises(UserError, match="1 of 1 responses could not be scored") as caught:
            scorer.require_mostly_scored(scored)
    assert reason in str(caught.value)
    assert KEY not in f"{caught.value}{scored}{scorer.rewards[0].entry}"


def test_a_server_that_never_answers_leaves_the_response_unscored():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert totals(judge(silent.getsockname()[1], timeout=0.1, retries=0), group("a")) == [None]


def test_a_templates_missing_column_is_found_before_any_request(server):
    with pytest.raises(BadRow, match="asks for 'rubric'"):
        totals(judge(server.server_port, template="{completion} {rubric}"), group("a"))
    assert server.requests == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"template": "{prompt}"}, "must contain"),
        ({"base_url": "127.0.0.1/v1"}, "must start with http"),
        ({"base_url": "http://me:word@127.0.0.1/v1"}, "cannot hold a password"),
        ({"concurrency": 0}, "above 0"),
    ],
)
def test_bad_args_are_explained(server, args, message):
    with pytest.raises(UserError, match=message):
        totals(judge(server.server_port, **args))


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("It makes 2 errors.\nScore: 7", 7),
        ("**Score:** 7.5/10", 7.5),
        ('{"score": 7, "errors": 2}', 7),
        ("Rating: [[7]]", 7),
        ("7 out of 10", 7),
        ("Score: 3 at first, but my final score is 7", 7),
        ("<think>Score: 3</think>7", 7),
        ("Either 3 or 7", None),
        ("Good.", None),
    ],
)
def test_reading_a_verdict(text, score):
    assert read_verdict(text) == score
