"""The slow, obvious twin of the trainer: one sequence at a time, through a model's own forward.

It imports nothing from the package under test.
"""

import torch
from transformers import AutoModelForCausalLM


def load(folder, device="cpu"):
    """Eager attention and experts are the library's plainest, and the only attention with a soft cap."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain).to(device).eval()


def distributions(model, prompt_ids, response_ids, temperature=1.0):
    """log pi(. | prompt, earlier response tokens) for each response token, as [tokens, vocabulary]."""
    ids = torch.tensor([prompt_ids + response_ids], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return (logits[0, len(prompt_ids) - 1 : -1].double() / temperature).log_softmax(-1)


def logprobs(model, prompt_ids, response_ids, temperature=1.0, sampled=None):
    """Of the response's tokens. With `sampled`, a 1 or 0 for each, only of those that the model sampled."""
    values = distributions(model, prompt_ids, response_ids, temperature)[range(len(response_ids)), response_ids]
    return values if sampled is None else values[[place for place, flag in enumerate(sampled) if flag]]


def indicator(ratio, advantage, clip_low, clip_high):
    """C_i of the closed form."""
    return (advantage > 0 and ratio <= 1 + clip_high) or (advantage < 0 and ratio >= 1 - clip_low)


def closed_form_backward(model, old_model, rows, temperature=1.0, clip_low=3e-4, clip_high=4e-4):
    """Add -dJ = -mean_i C_i A_i s_i mean_t d log pi(y_it) to the model's `grad`, and return each C_i.

    `rows` is one minibatch, as (prompt ids, response ids, advantage), and then `sampled` if some were supplied.
    """
    indicators = []
    for prompt_ids, response_ids, advantage, *sampled in rows:
        mean_logprob = logprobs(model, prompt_ids, response_ids, temperature, *sampled).mean()
        with torch.no_grad():
            old_mean_logprob = logprobs(old_model, prompt_ids, response_ids, temperature, *sampled).mean()
            ratio = (mean_logprob - old_mean_logprob).exp().item()
        indicators.append(indicator(ratio, advantage, clip_low, clip_high))
        (-indicators[-1] * advantage * ratio * mean_logprob / len(rows)).backward()
    return indicators


def gradients(model):
    """Take the trained weights' gradients out of the model, by name."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    taken = {name: torch.zeros_like(weight) if weight.grad is None else weight.grad for name, weight in trained.items()}
    model.zero_grad()
    return taken


@torch.no_grad()
def sgd_step(model, lr):
    for name, gradient in gradients(model).items():
        model.get_parameter(name).sub_(gradient, alpha=lr)


def relative_error(actual, expected):
    """|actual - expected| / |expected| over two mappings of names to tensors."""
    assert actual.keys() == expected.keys()
    error = sum((actual[name].double() - expected[name].double()).square().sum() for name in expected)
    return (error / sum(tensor.double().square().sum() for tensor in expected.values())).sqrt().item()
