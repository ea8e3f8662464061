"""The built-in tools. A docstring here is what the model reads."""

from gspo_trainer.sandbox.running import run_python


def python(code: str) -> str:
    """Run a Python program, and get what it prints. Each call starts afresh, with no network and no files.

    Args:
        code: The program.
    """
    execution = run_python(code, shows_last_value=True)
    return (execution.stdout + execution.stderr).rstrip() or "The program printed nothing."
