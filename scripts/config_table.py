"""Rewrites the table of keys at the end of docs/config.md from the schema."""

from pathlib import Path

from gspo_trainer.cli.commands import shown
from gspo_trainer.config.schema import Config, settings

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
HEADER = "| Key | Default | Meaning | Free |\n|---|---|---|---|\n"


def updated_page() -> str:
    rows = []
    for name, value, declared in settings(Config()):
        rules = declared.metadata
        choices = ", ".join(f"`{shown(choice)}`" for choice in rules.get("choices", ()))
        meaning = rules["meaning"] + (choices and f". One of {choices}")
        rows.append(f"| `{name}` | {shown(value)} | {meaning} | {'yes' if rules.get('free') else 'no'} |\n")
    return PAGE.read_text(encoding="utf-8").partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
