"""`reward_model` against the same tiny classifiers, called on one text at a time."""

import pytest
import tiny
import torch
from reward_setup import group, totals
from transformers import AutoConfig, AutoModelForSequenceClassification

from gspo_trainer.errors import UserError

LABELS = {0: "NEGATIVE", 1: "NEUTRAL", 2: "POSITIVE"}
RESPONSES = [" a rather long one", " no", " middling", "", " yes!"]


class Classifier:
    def __init__(self, folder, model_type, tokenizer, **settings):
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **tiny.SHAPE | {"initializer_range": 0.5} | settings)
        self.model = AutoModelForSequenceClassification.from_config(config).eval()
        self.folder, self.tokenizer = str(folder), tokenizer
        self.model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def logits(self, texts, last=None):
        ids = [self.tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]
        return torch.cat([self.model(torch.tensor([each[-last:] if last else each])).logits for each in ids])

    def totals(self, sampled, **args):
        found = totals({"fn": "reward_model", "args": {"model": self.folder, "device": "cpu", **args}}, sampled)
        return pytest.approx(found, abs=1e-4)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    tokenizer = tiny.tokenizer(adds_bos=True, chat_template=None)
    return Classifier(
        tmp_path_factory.mktemp("encoder"), "bert", tokenizer, id2label=LABELS, max_position_embeddings=64
    )


@pytest.mark.parametrize(("label", "batch_size"), [("positive", 1), ("POSITIVE", 2), (2, 16)])
def test_an_encoder_gives_the_labels_probability_at_any_batch_size(encoder, label, batch_size):
    expected = encoder.logits([f"<s>question{response}" for response in RESPONSES]).softmax(-1)[:, 2]
    assert expected.std() > 0.01
    assert encoder.totals(group(RESPONSES), label=label, batch_size=batch_size) == expected.tolist()


def test_the_logit_of_the_response_alone(encoder):
    expected = encoder.logits(["<s>yes", "<s>no way"])[:, 0].tolist()
    assert encoder.totals(group(["yes", "no way"]), label=0, output="logit", include_prompt=False) == expected


def test_a_cross_encoder_gets_prompt_and_response_as_a_pair(encoder):
    inputs = [encoder.tokenizer("question", response, return_tensors="pt") for response in ("yes", "no way")]
    expected = [encoder.model(**each).logits[0, 0].item() for each in inputs]
    assert encoder.totals(group(["yes", "no way"]), label=0, output="logit", pair=True) == expected


@pytest.mark.parametrize(("args", "limit"), [({}, 64), ({"max_length": 10}, 10)])
def test_a_text_over_the_limit_loses_its_start(encoder, args, limit):
    expected = encoder.logits(["<s>" + ("x" * 500 + response)[-(limit - 1) :] for response in RESPONSES])[:, 0]
    assert encoder.totals(group(RESPONSES, "x" * 500), label=0, output="logit", **args) == expected.tolist()


@pytest.mark.parametrize(
    ("pad_token", "pad_id"),
    [("<pad>", tiny.PAD), ("</s>", tiny.EOS), (None, None), ("<pad>", None), ("</s>", tiny.PAD)],
)
def test_a_decoder_uses_its_own_chat_template_with_one_bos_whatever_its_padding(tmp_path, pad_token, pad_id):
    tokenizer = tiny.tokenizer(adds_bos=True, pad_token=pad_token)
    tokenizer.padding_side = "left"
    decoder = Classifier(tmp_path, "llama", tokenizer, num_labels=1, pad_token_id=pad_id)
    expected = decoder.logits([f"<s>user: question\nassistant: {response}\n" for response in RESPONSES])[:, 0]
    assert expected.std() > 0.01
    assert decoder.totals(group(RESPONSES)) == expected.tolist()
    assert decoder.totals(group(RESPONSES), output="probability") == expected.sigmoid().tolist()


def test_a_decoder_gets_the_whole_chat_with_a_begun_reply_completed(tmp_path):
    decoder = Classifier(tmp_path, "llama", tiny.tokenizer(), num_labels=1)
    chat = [{"role": role, "content": text} for role, text in (("system", "s"), ("user", "u"), ("assistant", "well"))]
    expected = decoder.logits(["<s>system: s\nuser: u\nassistant: well, no\n"])[:, 0].tolist()
    assert decoder.totals(group([", no"], chat)) == expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "one of NEGATIVE, NEUTRAL, POSITIVE"),
        ({"label": "happy"}, "one of NEGATIVE, NEUTRAL, POSITIVE, not happy"),
        ({"output": "rank"}, "probability or logit"),
        ({"device": "gpu"}, "not 'gpu'"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"batch_size": 0}, "at least 1"),
        ({"model": "./no/such/folder"}, "cannot load"),
    ],
)
def test_bad_args_are_explained(encoder, args, message):
    with pytest.raises(UserError, match=message):
        encoder.totals(group("a"), **args)


def test_a_language_model_is_refused_because_its_head_would_be_random(encoder, tmp_path):
    with pytest.raises(UserError, match="not a trained sequence classifier"):
        encoder.totals(group("a"), model=tiny.save(tmp_path))


def test_pickled_weights_are_refused(tmp_path):
    classifier = Classifier(tmp_path, "llama", tiny.tokenizer(), num_labels=1)
    (tmp_path / "model.safetensors").unlink()
    torch.save(classifier.model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        classifier.totals(group("a"))


def test_unfinished_thinking_has_probability_zero(encoder):
    (finished,) = encoder.logits(["<s>hm</think>yes"]).softmax(-1)[:, 2].tolist()
    opened = group(["yes", "hm</think>yes"], prompt_text="assistant: <think>\n")
    assert encoder.totals(opened, label=2, include_prompt=False) == [0, finished]
    assert encoder.totals(group(["<think>yes"]), label=2) == [0]


def test_unfinished_thinking_never_outscores_a_finished_response_with_a_negative_logit(encoder):
    logits = encoder.logits([f"<s>question{response}" for response in RESPONSES])
    label = int(logits.min(0).values.argmin())
    finished = logits[:, label].tolist()
    assert min(finished) < 0
    sampled = group([*RESPONSES, "<think>hm"])
    assert encoder.totals(sampled, label=label, output="logit") == [*finished, min(finished)]


def test_special_tokens_are_hidden_and_the_answer_can_be_scored_alone(encoder):
    args = {"label": 0, "output": "logit", "include_prompt": False}
    expected = encoder.logits(["<s>yes"])[:, 0].tolist()
    assert encoder.totals(group(["yes</s><|im_start|>"]), **args) == expected
    assert encoder.totals(group(["<think>no</think><answer>yes</answer>"]), answer_only=True, **args) == expected


def test_under_a_negative_weight_unfinished_thinking_gets_the_full_penalty(encoder):
    entry = {"fn": "reward_model", "weight": -1, "args": {"model": encoder.folder, "device": "cpu", "label": 2}}
    finished, unfinished = totals(entry, group(["yes", "<think>yes"]))
    assert unfinished == -1 < finished
