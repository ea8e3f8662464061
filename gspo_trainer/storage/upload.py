"""Uploads a final model to the Hugging Face Hub, for a run that sets `hub.repo`."""

import shlex
from pathlib import Path

from gspo_trainer.config.schema import HubConfig
from gspo_trainer.errors import RunError, UserError


def check_hub_settings(settings: HubConfig) -> None:
    """Refuse a bad repository name or a missing token before training, without the network."""
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(settings.repo)
    except ValueError as error:
        raise UserError(f"hub.repo: {error}") from None
    if not get_token():
        raise UserError("hub.repo needs a token with write access: run `hf auth login`, or set HF_TOKEN.")


def push(settings: HubConfig, model: Path) -> str:
    """Upload a model folder, and return the repository's address."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        repo = hub.create_repo(str(settings.repo), private=settings.private, exist_ok=True)
        hub.upload_folder(repo_id=repo.repo_id, folder_path=model, commit_message="Upload a model trained with GSPO")
    except Exception as error:  # the client passes on its HTTP library's errors, whose types vary between versions
        again = shlex.join(["gspo-train", str(model.parent), f"hub.repo={settings.repo}"])
        reason = " ".join(str(error).split())
        raise RunError(
            f"Cannot upload to {settings.repo}: {reason}\nThe model is in {model}. To retry: {again}"
        ) from None
    return str(repo)
