"""Rewrites the table of keys at the end of docs/config.md from the schema, and that of docs/migrating.md."""

from collections.abc import Sequence
from pathlib import Path

from gspo_trainer.cli.commands import shown
from gspo_trainer.config.other_trainers import NO_COUNTERPART, SETTINGS
from gspo_trainer.config.schema import Config, settings

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"
MIGRATION_PAGE = PAGE.with_name("migrating.md")
MIGRATION_HEADER = "| Here | TRL | verl |\n|---|---|---|\n"
MISSING_HEADER = "| Theirs | Why there is none |\n|---|---|\n"


def updated_migration_page() -> str:
    """Return the page with one row for each setting of TRL or verl: our name for it, or why there is none."""
    page = _with_table(MIGRATION_PAGE.read_text(encoding="utf-8"), MIGRATION_HEADER, SETTINGS)
    missing = []
    for names, instead in NO_COUNTERPART.items():
        missing.append((", ".join(f"`{name}`" for name in names.split()), instead))
    return _with_table(page, MISSING_HEADER, missing)


def _with_table(page: str, header: str, rows: Sequence[Sequence[str]]) -> str:
    before, _, rest = page.partition(header)
    after = f"\n{rest}".partition("\n\n")[2]
    lines = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return before + header + lines + (f"\n{after}" if after else "")


def updated_page() -> str:
    """Return the page with one row for each key of the schema."""
    rows = []
    for name, value, declared in settings(Config()):
        rules = declared.metadata
        meaning = rules["meaning"]
        if "choices" in rules:
            choices = ", ".join(f"`{shown(choice)}`" for choice in rules["choices"])
            meaning += f". One of {choices}"
        free = "†" if rules.get("free") else ""
        rows.append(f"| `{name}`{free} | {shown(value)} | {meaning} |\n")
    prose = PAGE.read_text(encoding="utf-8").partition(HEADER)[0]
    return prose + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
    MIGRATION_PAGE.write_text(updated_migration_page(), encoding="utf-8")
