"""The reference pages say what the code does."""

import dataclasses
import re
import runpy
from pathlib import Path

import talker
import zoo

from gspo_trainer.rewards.builtin.code_tests import SETUP_COLUMNS, TEST_COLUMNS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_config_page_is_the_schema():
    script = runpy.run_path(str(ROOT / "scripts" / "config_table.py"))
    assert script["PAGE"].read_text("utf-8") == script["updated_page"](), "Run scripts/config_table.py"
    assert script["MIGRATION_PAGE"].read_text() == script["updated_migration_page"](), "Run scripts/config_table.py"


def test_the_metrics_page_lists_exactly_what_a_run_can_log(project):
    settings = "steps=1 gspo.kl_coef=0.1 gspo.router_coef=0.1 rollout.refill_rounds=1 eval.samples=2"
    settings += " gspo.importance_cap=2"
    run = project.train("run", f"model.name={zoo.save('experts', 'mixtral')}", *settings.split())
    tools = f"model.name={talker.save('talker')}", f"tools={talker.TASKS}:add", "steps=1"
    names = [*run.rows("metrics")[-1], *project.train("episodes", *tools).rows("metrics")[-1]]
    names += project.train("mixture", "steps=1", "optim.lr=auto", "tasks.TASK.weight=1").rows("metrics")[-1]
    taught = "warm_start.path=data.jsonl", "warm_start.completion_column=answer", f"teacher.name={project.model}"
    names += [name for row in project.train("taught", "steps=1", *taught).rows("metrics") for name in row]
    # A task has all the held-out metrics of a run, and the page lists only the first.
    names = [name for name in names if not re.fullmatch(r"eval/TASK/(?!prompts|reward\b).*", name)]
    logged = {re.sub(r"\b(mixed|add)\b", "NAME", re.sub(r"@\d+", "@K", name)) for name in names}
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs" / "metrics.md").read_text())
    listed = set(re.findall(r"`(.*?)`", " ".join(first_cells)))
    assert listed | {f"{name}/stderr" for name in listed if re.fullmatch("eval/.*(?<!prompts)", name)} == logged


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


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


# These decide what is logged, when files are written, or how fast the same thing is computed.
NOT_ABOUT_TRAINING = re.compile(
    r"(logging|log|eval|save|hub|trackio|dataloader|ddp|do|include)_.*"
    r"|(vllm_server|torch_compile|torch_empty|use_transformers)_.*"
    r"|.*_(checkpointing_kwargs|full_eval|eval_batch_size)"
    r"|use_cache|use_cpu|disable_tqdm|project|prediction_loss_only|batch_eval_metrics|enable_jit_checkpoint|debug"
    r"|restore_callback_states_from_checkpoint|accelerator_config|label_names|length_column_name|skip_memory_metrics"
    r"|local_rank|ds3_gather_for_generation|pad_to_multiple_of|cache_implementation|vllm_enable_sleep_mode"
    r"|vllm_group_port|num_completions_to_print|transformers_continuous_batching_config"
)


def test_the_migration_page_has_every_setting_of_trl_that_changes_training():
    from trl import GRPOConfig

    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "migrating.md").read_text()))
    theirs = {field.name for field in dataclasses.fields(GRPOConfig)}
    assert {name for name in theirs - listed if not NOT_ABOUT_TRAINING.fullmatch(name)} == set()
