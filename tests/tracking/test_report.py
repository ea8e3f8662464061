"""What a run leaves for people to read: the report, the model card and TensorBoard's files."""

import base64
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import yaml
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gspo_trainer.cli.commands import export_command
from gspo_trainer.storage.run_folder import RunFolder
from gspo_trainer.tracking.report import page

HOSTILE = '</div><script>document.title="run"</script><img src=x onerror=alert(1)> &amp; {{ 7*7 }}'
OTHER_SCRIPTS = "三たす四は ما هو"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            attributes = dict(attributes)
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            self.images[attributes["alt"]] = [text.strip() for text in ElementTree.fromstring(svg).itertext()]

    def handle_data(self, data):
        self.texts.append(data)


def report(run):
    return Page((run.path / "report.html").read_text())


def test_the_report_has_every_curve_and_the_same_prompts_before_and_after_which_stay_text(project):
    run = project.write_reports().train("run", "rewards=[rewards.py:mixed,{fn:rewards.py:vowels,name:'_$a<b>$'}]")
    shown = report(run)
    for topic in ("Training reward", "Held-out reward", "clipped", "length", "Entropy", "Where the time went"):
        assert any(topic in title for title in shown.images)
    assert "_$a<b>$" in shown.images["Training reward"]
    by_step = {step: [row for row in run.rows("eval_samples") if row["step"] == step] for step in (0, 3)}
    texts = iter(shown.texts)
    for before, after in zip(by_step[0], by_step[3], strict=True):
        assert all(
            text in texts for text in filter(None, [before["prompt"], before["completion"], after["completion"]])
        )
    assert not re.search(r"https?:|<link|<script", (run.path / "report.html").read_text())

    hostile = {"prompt": [{"role": "user", "content": OTHER_SCRIPTS}], "completion": HOSTILE + "\x1b\ud800"}
    rows = [row | hostile for row in run.rows("eval_samples")]
    (run.path / "eval_samples.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shown = Page(page(RunFolder(run.path)).encode().decode())
    assert shown.tags == report(run).tags and "script" not in shown.tags
    assert HOSTILE + r"\x1b\ud800" in shown.texts and f"user: {OTHER_SCRIPTS}" in shown.texts


def test_the_report_is_refreshed_at_each_evaluation(project):
    source = "import pathlib\ndef score(completion, step):\n    page = pathlib.Path('run/report.html')\n"
    (project.folder / "peek.py").write_text(
        source + "    return float(page.exists() and 'step 2 of' in page.read_text())"
    )
    run = project.write_reports().train("run", "rewards=peek.py:score", "eval.every=2")
    assert [row["reward/mean"] for row in run.metrics[1:]] == [0, 0, 1]
    assert "step 3 of 3" in "".join(report(run).texts)


def test_an_interrupted_run_with_nothing_held_out_has_a_report(project, monkeypatch):
    monkeypatch.setenv("SIGNAL_AT", "3 SIGTERM 0")
    project.write_reports()
    assert project.exit_status("run", "rewards=rewards.py:signalling", "eval.max_prompts=0") == 143
    assert "step 2 of 3" in "".join(report(project.run("run")).texts)


def test_a_report_that_cannot_be_written_costs_only_a_warning(project, capsys):
    run = project.train("run", "steps=1")
    (run.path / "report.html.partial").mkdir()
    project.write_reports().train("run", "steps=2")
    assert "Warning: Cannot write" in capsys.readouterr().out and run.metrics[-1]["step"] == 2


def test_the_card_has_the_base_the_scores_and_the_config_but_nothing_private(project):
    rewards = "rewards=[rewards.py:mixed,{fn:regex,args:{pattern:secret}}]"
    run = project.train("run", rewards, "checkpoint.every=2", "data.system_prompt=```<b>")
    card = ModelCard.load(run.path / "final" / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None  # a folder is no Hub id
    first, last = (f"{row['eval/reward']:.3f} +/- {row['eval/reward/stderr']:.3f}" for row in run.metrics[::3])
    assert f"| `reward` | {first} | {last} |" in card.text
    settings = yaml.safe_load(re.search(r"(?s)(`{4,})yaml\n(.*)\1", card.text)[2])
    assert (settings["optim"]["lr"], settings["data"]["path"]) == (0.02, "data.jsonl")
    assert project.model.endswith("/" + settings["model"]["name"])
    assert "secret" not in card.text and str(project.folder.parent) not in card.content

    export_command([str(run.path / "checkpoints" / "step-2"), "earlier"])
    earlier = ModelCard.load(project.folder / "earlier" / "README.md").text
    assert "for 2 steps" in earlier and "Step 3" not in earlier


def test_tensorboard_holds_every_metric_once_when_a_run_goes_back_to_a_checkpoint(project):
    run = project.train("run", "log.tensorboard=true", "checkpoint.every=2", "steps=4")
    for later in ("final", "checkpoints/step-4"):
        shutil.rmtree(run.path / later)
    for file in (run.path / "tensorboard").iterdir():  # files are read in the order of their names' whole seconds
        file.rename(file.with_name("events.out.tfevents.0"))
    project.train("run", "log.tensorboard=true", "steps=4")
    events, rows = EventAccumulator(str(run.path / "tensorboard")).Reload(), run.rows("metrics")
    for name in rows[-1].keys() - {"step"}:
        logged = [row for row in rows if row.get(name) is not None]
        assert [each.step for each in events.Scalars(name)] == [row["step"] for row in logged]
        assert [each.value for each in events.Scalars(name)] == pytest.approx([row[name] for row in logged])
