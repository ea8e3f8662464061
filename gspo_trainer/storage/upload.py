"""Uploads a final model to the Hugging Face Hub, for a run that sets `hub.repo`."""

import shlex
from pathlib import Path
from typing import Any

from gspo_trainer.config.schema import HubConfig
from gspo_trainer.errors import RunError, UserError


def check_hub_settings(settings: HubConfig) -> None:
    """Refuse a bad repository name, a missing token or a public repository before training."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(settings.repo)
    except ValueError as error:
        raise UserError(f"hub.repo: {error}") from None
    if not get_token():
        raise UserError("hub.repo needs a token with write access: run `hf auth login`, or set HF_TOKEN.")
    hub, repo = HfApi(), str(settings.repo)
    try:
        _refuse_public(hub, repo if "/" in repo else f"{hub.whoami()['name']}/{repo}", settings)
    except UserError:
        raise
    except Exception:  # it is new, or the Hub is out of reach. The upload asks again
        return


def _refuse_public(hub: Any, repo: str, settings: HubConfig) -> None:
    if settings.private and not hub.model_info(repo, timeout=30).private:
        raise UserError(f"hub.repo={repo} exists and is public. To publish the model there, set hub.private=false.")


def push(settings: HubConfig, model: Path) -> str:
    """Upload a model folder, and return the repository's address."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        repo = hub.create_repo(str(settings.repo), private=settings.private, exist_ok=True)
        _refuse_public(hub, repo.repo_id, settings)
        hub.upload_folder(repo_id=repo.repo_id, folder_path=model, commit_message="Upload from gspo-train")
    except Exception as error:  # the client passes on its HTTP library's errors, whose types vary between versions
        again = shlex.join(["gspo-train", str(model.parent), f"hub.repo={settings.repo}"])
        reason = " ".join(str(error).split())
        raise RunError(
            f"Cannot upload to {settings.repo}: {reason}\nThe model is in {model}. To retry: {again}"
        ) from None
    return str(repo)
