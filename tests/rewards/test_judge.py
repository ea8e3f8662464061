"""`judge` against `transformers serve`, and against a scripted server for what a real one rarely does."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiny
import torch
from reward_setup import group, ours, running, scores, totals

from gspo_trainer.cli.commands import train_command
from gspo_trainer.data.columns import BadRow, Unscorable
from gspo_trainer.errors import UserError
from gspo_trainer.rewards.builtin import judge as judge_module
from gspo_trainer.rewards.builtin.judge import Judge, read_verdict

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


@pytest.mark.slow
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
        self.server.requests.append(
            request | {"authorization": self.headers["Authorization"], "all": str(self.headers)}
        )
        status, reply = self.server.respond(request["messages"][0]["content"])
        if "temperature" in request and self.server.refuses_temperature:
            status, reply = 400, {"error": {"message": "Unsupported value: 'temperature' does not support 0."}}
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        headers = {"Content-Type": "application/json", "Content-Length": len(body)} | self.server.retry_headers
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def verdict(text, finish_reason="stop"):
    return 200, {"choices": [{"index": 0, "finish_reason": finish_reason, "message": {"content": text}}]}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("TEST_JUDGE_KEY", KEY)
    with serving() as server:
        yield server


@contextmanager
def serving():
    """Its verdict is the question, until a test sets `respond`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.respond = [], verdict
        server.refuses_temperature, server.retry_headers = False, {"Retry-After-Ms": 1}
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


@pytest.mark.parametrize(("variable", "sent"), [(None, "none"), ("TEST_JUDGE_KEY", KEY)])
def test_another_host_gets_nothing_from_openais_variables(server, monkeypatch, variable, sent):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Api-Key: secret\nauthorization: Bearer secret")
    entry = judge(server.server_port, api_key_env=variable)
    monkeypatch.setenv("OPENAI_BASE_URL", entry["args"]["base_url"])
    if variable is None:
        del entry["args"]["api_key_env"]
    assert totals(entry, group("7")) == [0.7]
    (request,) = server.requests
    assert request["authorization"] == f"Bearer {sent}" and "secret" not in request["all"]


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", KEY),
        ("https://eu.api.openai.com/v1", KEY),
        ("http://api.openai.com/v1", "none"),
        ("https://api.openai.com.invalid/v1", "none"),
        ("https://other.invalid/api.openai.com", "none"),
    ],
)
def test_only_openai_has_a_default_key(monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert Judge(url, "m")._endpoint._client.api_key == key  # nothing is sent


def test_the_key_follows_no_redirect_and_goes_through_no_proxy(server, monkeypatch):
    with serving() as other:
        address = f"http://127.0.0.1:{other.server_port}"
        monkeypatch.setenv("http_proxy", address)
        monkeypatch.setenv("no_proxy", "")
        server.respond, server.retry_headers = lambda _: (307, {}), {"Location": address}
        assert totals(judge(server.server_port), group("7")) == [0.7]
    assert [request["authorization"] for request in server.requests + other.requests] == [f"Bearer {KEY}", None]


def test_a_server_that_wants_a_key_says_how_to_name_one(server):
    server.respond = lambda _: (401, {})
    with pytest.raises(UserError, match=r"needs a key in a variable that args\.api_key_env names"):
        totals(judge(server.server_port, api_key_env=None), group("a"))


def test_only_a_response_that_the_server_refuses_ranks_with_the_worst(server):
    server.respond = lambda question: (int(question), {}) if len(question) == 3 else verdict(question)
    assert totals(judge(server.server_port, retries=0), group(["3", "9", "400", "503"])) == [0.3, 0.9, 0.3, None]


@pytest.mark.parametrize(("weight", "expected"), [(1, [0, 0, 0.7]), (-1, [-1, -1, -0.7])])
def test_an_unfinished_response_gets_the_worst_score(server, weight, expected):
    responses = ["<think>hm", "7 plus", "\\boxed{7} and"]
    server.respond = lambda _: verdict("7")
    assert totals(judge(server.server_port) | {"weight": weight}, group(responses, cut_off=responses[1:])) == expected


@pytest.mark.parametrize("answer", [None, " ", float("nan")])
def test_nothing_is_judged_against_an_empty_reference(server, answer):
    with running(judge(server.server_port, template="{completion}{answer}")) as scorer:
        assert scores(scorer, group("7", answer=answer))[0].total is None
        with pytest.raises(Unscorable, match="cannot read the answer"):
            scorer.check_scorable({"answer": answer})
    assert server.requests == []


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
        ((200, b"\xff\xfe\xfa"), "failed"),
        ((200, None), "not a chat completion"),
        ((200, {"choices": "7"}), "not a chat completion"),
        ((200, {"choices": [None]}), "no message"),
        ((200, {"choices": [{"index": 0, "message": None}]}), "no message"),
        ((200, {"choices": [{"index": 0}]}), "no message"),
        ((200, {"choices": [{"message": {"role": "assistant"}}]}), "no message"),
        ((429, {"error": {"code": "insufficient_quota", "message": "no credit"}}), "no credit"),
        (verdict([None, {"type": "text", "text": None}]), "holds no score"),
        (verdict("<think>Score: 3, or"), "holds no score"),
        (verdict(None), "holds no score"),
        (verdict("Score: 11"), "holds no score from 0 to 10"),
        (verdict("It makes 3 mistakes, so", "length"), "cut off"),
        (verdict("Score: 1", "content_filter"), "cut off"),
    ],
)
def test_a_failure_leaves_the_response_unscored_and_says_why_without_the_key(server, reply, reason):
    server.respond = lambda _: reply
    with running([judge(server.server_port), ours("value")]) as scorer:
        (score,) = scores(scorer, group("1"))
    assert score.total is None
    assert reason in score.unscored_because
    assert KEY not in f"{score}{scorer.rewards[0].entry}"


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
        ({"base_url": "http://127.0.0.1/v1?api-key=word"}, "cannot hold a password"),
        ({"concurrency": 0}, "above 0"),
        ({"retries": -1}, "cannot be negative"),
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
        ("Score: 10/100", 1),
        ("Score: **10** / 100", 1),
        ("Score: 10%", 1),
        ("Rating: 4 (out of 5)", 8),
        ("Score: 10 points of 100", 1),
        ("Score: 5 on a scale of 1 to 5", 10),
        ("I give it 4/5.", 8),
        ("It earns a score of 7 despite 2 slips", 7),
        ("**7**\n\nIt is clear.", 7),
        ("Score: .5", 0.5),
        ("Score: 7,5", None),
        ("Score: 7-8", None),
        ("Score: 1e2", None),
        ("Score: 7/0", None),
        ("Score: \N{MINUS SIGN}3", None),
        ("The response says 10, which is wrong.", None),
    ],
)
def test_reading_a_verdict(text, score):
    assert read_verdict(text) == score


def test_content_given_as_a_list_of_parts_is_read(server):
    parts = [
        {"type": "text", "text": "Score"},
        {"type": "text", "text": ": 7"},
        {"type": "thinking", "text": "Score: 2"},
    ]
    server.respond = lambda _: verdict(parts)
    assert totals(judge(server.server_port), group("a")) == [0.7]


def test_unfinished_thinking_scores_zero_without_a_request(server):
    plain = group(["<think>Score: 9", "<think>hm</think>7<|im_start|>"])
    opened = group(["Score: 9", "hm</think>5"], prompt_text="assistant: <think>\n")
    assert totals(judge(server.server_port), plain, opened) == [0, 0.7, 0, 0.5]
    assert sorted(questions(server)) == ["<think>hm</think>7", "hm</think>5"]


def test_the_judge_can_be_shown_the_answer_only(server):
    sampled = group(["<think>9</think>So 8: <answer>7</answer>"])
    assert totals(judge(server.server_port, answer_only=True), sampled) == [0.7]
    assert questions(server) == ["7"]


def questions(server):
    return [request["messages"][0]["content"] for request in server.requests]


def test_a_refused_temperature_is_dropped_and_stays_dropped(server):
    server.refuses_temperature = True
    with running(judge(server.server_port, retries=0)) as scorer:
        assert [score.total for score in scores(scorer, group("123"))] == [0.1, 0.2, 0.3]
        server.requests.clear()
        assert [score.total for score in scores(scorer, group("45"))] == [0.4, 0.5]
    assert ["temperature" in request for request in server.requests] == [False, False]


def test_a_temperature_that_the_user_set_is_never_dropped(server):
    server.refuses_temperature = True
    with running(judge(server.server_port, request={"temperature": 0.3})) as scorer:
        (score,) = scores(scorer, group("1"))
    assert "'temperature' does not support" in score.unscored_because
    assert [request["temperature"] for request in server.requests] == [0.3]


def test_another_error_that_mentions_the_temperature_does_not_drop_it(server):
    server.respond = lambda question: (400, {"error": "too long; temperature=0"}) if question == "1" else verdict("2")
    assert totals(judge(server.server_port, concurrency=1), group("12")) == [0, 0.2]
    assert server.requests[-1]["temperature"] == 0


class Clock:
    """Time that passes only when the judge waits."""

    def __init__(self):
        self.pauses = []

    def now(self):
        return sum(self.pauses)

    async def sleep(self, seconds):
        self.pauses.append(seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(judge_module, "sleep", clock.sleep)
    monkeypatch.setattr(judge_module, "monotonic", clock.now)
    monkeypatch.setattr(judge_module, "time", clock.now)
    return clock


@pytest.mark.parametrize(
    ("headers", "args", "seconds"),
    [
        ({}, {}, 120),
        ({"Retry-After": 2}, {}, 120),
        ({"Retry-After-Ms": 1}, {}, 120),
        ({"Retry-After": "soon"}, {}, 120),
        ({}, {"retries": 4}, 60),
        ({}, {"retries": 0, "rate_limit_wait": 600}, 500),
    ],
)
def test_a_long_rate_limit_is_waited_out(server, clock, headers, args, seconds):
    server.retry_headers = headers
    server.respond = lambda question: (429, {}) if clock.now() < seconds else verdict(question)
    assert totals(judge(server.server_port, concurrency=1, **args), group("12")) == [0.1, 0.2]
    assert seconds <= clock.now() <= seconds + 15
    assert len(server.requests) < seconds


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "headers", [{"Retry-After": 45}, {"Retry-After-Ms": 45000}, {"Retry-After": formatdate(45, usegmt=True)}]
)
def test_retry_after_is_honoured(server, clock, status, headers):
    replies = iter([(status, {}), verdict("7")])
    server.respond, server.retry_headers = lambda _: next(replies), headers
    assert totals(judge(server.server_port), group("a")) == [0.7]
    assert clock.pauses == [45]


@pytest.mark.parametrize(("headers", "waited"), [({}, 180), ({"Retry-After": 3600}, 0)])
def test_a_rate_limit_that_never_ends_costs_a_batch_one_wait(server, clock, headers, waited):
    server.respond, server.retry_headers = lambda _: (429, {}), headers
    with running(judge(server.server_port, concurrency=1)) as scorer:
        for batches in (1, 2):
            found = scores(scorer, group("12345"))
            assert all("raise its rate_limit_wait" in score.unscored_because for score in found)
            assert clock.now() == batches * waited


def test_a_dead_endpoint_is_not_retried_for_every_response(clock):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        assert totals(judge(not_listening.getsockname()[1], concurrency=1), group("a" * 40)) == [None] * 40
    assert clock.pauses == [0.5, 1, 2, 4] * judge_module.FAILURES_WHEN_DOWN


def test_a_wait_can_be_cancelled(server, monkeypatch):
    server.respond, server.retry_headers = lambda _: (429, {}), {"Retry-After": 170}

    async def cancel_once_waiting():
        waiting = asyncio.Event()

        async def announced_sleep(seconds):
            waiting.set()
            await asyncio.sleep(seconds)

        monkeypatch.setattr(judge_module, "sleep", announced_sleep)
        reward = Judge(**judge(server.server_port, concurrency=1)["args"])
        call = asyncio.create_task(reward(["question"] * 3, ["a", "b", "c"]))
        await waiting.wait()
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        return asyncio.all_tasks() - {asyncio.current_task()}

    assert asyncio.run(cancel_once_waiting()) == set()
    assert len(server.requests) == 1
