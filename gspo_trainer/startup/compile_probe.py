"""`model.compile`: compiles the layers, and compares the result with the plain model before it is used."""

import torch

from gspo_trainer.engines.snapshot import Snapshot
from gspo_trainer.errors import UserError
from gspo_trainer.model.compiled import compile_layers, tolerate_later_failures
from gspo_trainer.model.policy import Policy
from gspo_trainer.startup.trials import TEMPERATURE, relative_distance, trial_subgroups


def compile_and_compare(trained: Policy, snapshot: Snapshot) -> None:
    """Compile the policy and its snapshot, and refuse if that changes the log-probs. All ranks call this together."""
    with snapshot.taken() as policy:
        if not policy.shortcuts.shared_cache:
            raise UserError("model.compile needs the fast paths, which are off for this run. Leave model.compile out.")
        subgroups = trial_subgroups(policy, seed=0)
        expected = policy(subgroups, TEMPERATURE)
        compile_layers(trained)
        compile_layers(policy)
        try:
            error = relative_distance(policy(subgroups, TEMPERATURE), expected)
        except torch._dynamo.exc.TorchDynamoException as failure:
            reason = " ".join(str(failure).splitlines()[:2])
            raise UserError(f"model.compile fails here: {reason} Leave model.compile out.") from None
    if error > max(1e-4, 8 * torch.finfo(policy.compute_dtype).eps):
        raise UserError(f"model.compile changes this model's log-probs by {error:.1e}. Leave model.compile out.")
    tolerate_later_failures()
