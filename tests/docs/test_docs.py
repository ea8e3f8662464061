"""The reference pages say what the code does."""

import re
import runpy
from pathlib import Path

import talker
import zoo

from gspo_trainer.tasks.rewards.builtin.code_tests import SETUP_COLUMNS, TEST_COLUMNS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_config_page_is_the_schema():
    script = runpy.run_path(str(ROOT / "scripts" / "config_table.py"))
    assert script["PAGE"].read_text() == script["updated_page"](), "Run scripts/config_table.py"
    assert script["MIGRATION_PAGE"].read_text() == script["updated_migration_page"](), "Run scripts/config_table.py"


def test_the_metrics_page_lists_exactly_what_a_run_can_log(project):
    settings = "steps=1 gspo.kl_coef=0.1 gspo.router_coef=0.1 rollout.refill_rounds=1 eval.samples=2"
    settings += " gspo.importance_cap=2"
    run = project.train("run", f"model.name={zoo.save('experts', 'mixtral')}", *settings.split())
    tools = f"model.name={talker.save('talker')}", f"tools={talker.TASKS}:add", "steps=1"
    names = [*run.rows("metrics")[-1], *project.train("episodes", *tools).rows("metrics")[-1]]
    logged = {re.sub(r"\b(mixed|add)\b", "NAME", re.sub(r"@\d+", "@K", name)) for name in names}
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs" / "metrics.md").read_text())
    listed = set(re.findall(r"`(.*?)`", " ".join(first_cells)))
    assert listed | {f"{name}/stderr" for name in listed if name.startswith("eval/")} == logged


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_every_test_that_a_page_names_exists():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", page.read_text())}
    named -= {*TEST_COLUMNS, *SETUP_COLUMNS}
    assert named and not {name for name in named if f"def {name}(" not in source}


def test_every_source_file_that_a_page_names_exists():
    folders = {path.name for path in [*ROOT.iterdir(), *(ROOT / "gspo_trainer").iterdir()] if path.is_dir()}
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    ours = {name for name in named if name.partition("/")[0] in folders}
    assert ours and not {
        name for name in ours if not (ROOT / name).exists() and not (ROOT / "gspo_trainer" / name).exists()
    }
