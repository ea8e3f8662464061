"""`top_k`, `top_p` and stop strings."""

from collections import Counter

import pytest
import talker
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import MANY
from rig import DEVICE, TEMPERATURE, Rig, generate
from transformers import TopKLogitsWarper, TopPLogitsWarper

from gspo_trainer.cli.compose import compose
from gspo_trainer.cli.files import find_config
from gspo_trainer.engines.sampling import draw, nucleus
from gspo_trainer.model.tokens import ResponseTokens
from gspo_trainer.types import SamplingParams, TopKTopP

BYTES = talker.tokenizer()


@pytest.mark.gpu
@pytest.mark.parametrize("truncation", [TopKTopP(5), TopKTopP(None, 0.7), TopKTopP(9, 0.6), TopKTopP(999, 1e-9)])
def test_tokens_are_drawn_as_transformers_would_and_keep_the_policys_log_probs(truncation):
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * 2
    warped = TopKLogitsWarper(truncation.top_k or 300)(None, logits / 0.7)
    expected = TopPLogitsWarper(truncation.top_p or 1.0)(None, warped).softmax(-1)[0]
    uniforms = (torch.arange(4000, dtype=torch.float64, device=DEVICE) + 0.5) / 4000
    drawn = [draw(logits.to(DEVICE).expand(200, -1), part, 0.7, truncation) for part in uniforms.split(200)]
    tokens, logprobs = (torch.cat(parts).cpu() for parts in zip(*drawn, strict=True))
    counts = Counter(tokens.tolist())
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 4000 for token in range(300)] == pytest.approx(expected.tolist(), abs=1e-3)
    torch.testing.assert_close(logprobs, (logits[0] / 0.7).log_softmax(-1)[tokens])


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.integers(1, 3000),
    st.sampled_from([0, 1e-3, 1, 4, 60]),  # from all equal, to most of them 0
    st.sampled_from([torch.float32, torch.bfloat16, torch.int8]),  # ever more ties
    st.integers(0, 10**6),
)
def test_the_nucleus_is_that_of_a_stable_sort(vocabulary, spread, dtype, seed):
    random = torch.Generator().manual_seed(seed)
    probabilities = (torch.randn(3, vocabulary, generator=random) * spread).to(dtype).float().softmax(-1)
    masses, tokens = probabilities.double().sort(descending=True, stable=True)
    ends = masses.cumsum(-1)
    for top_p in (1e-30, torch.rand((), generator=random).item(), 1 - 1e-6):
        kept = masses * (ends - masses < top_p * ends[:, -1:])
        assert nucleus(probabilities, top_p).equal(torch.zeros_like(kept).scatter(1, tokens, kept).float())


def test_the_nucleus_ends_where_top_p_is_just_reached_and_a_broken_row_harms_no_other():
    probabilities = torch.tensor([[0.125, 0.5, 0.125, 0.125, 0.125], [torch.nan] * 5])
    assert nucleus(probabilities, 0.5)[0].tolist() == [0, 0.5, 0, 0, 0]
    assert nucleus(probabilities, 0.75)[0].tolist() == [0.125, 0.5, 0.125, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("fast_paths", [True, False])
def test_an_engine_that_may_draw_only_the_likeliest_token_is_greedy(tiny_model, fast_paths):
    rig = Rig(tiny_model, fast_paths=fast_paths)
    narrow = generate(rig.engine, MANY, SamplingParams(10, TEMPERATURE, rig.source.stop_ids, TopKTopP(1, 0.9)))
    greedy = rig.sample(MANY, temperature=0)
    assert [[each.ids for each in own] for own in narrow] == [[each.ids for each in own.responses] for own in greedy]


@settings(derandomize=True, max_examples=300)
@given(st.text("ab é語", max_size=12), st.lists(st.text("ab é語", min_size=1, max_size=3), min_size=1, max_size=2))
def test_a_turn_ends_with_the_token_that_completes_a_stop_string(text, stops):
    tokens = ResponseTokens(BYTES, frozenset(), stop_strings=stops)
    ids = BYTES(text, add_special_tokens=False)["input_ids"]
    lengths = range(1, len(ids) + 1)
    expected = next((n for n in lengths if any(stop in BYTES.decode(ids[:n]) for stop in stops)), None)
    assert next((n for n in lengths if tokens.ends_turn(ids[:n])), None) == expected


def test_a_stop_in_the_middle_of_a_token_cuts_the_text_and_keeps_the_ids(project):
    plain = project.train("plain", "steps=1", "rollout.group_size=16").samples
    stopped = project.train("stopped", "steps=1", "rollout.group_size=16", "rollout.stop=[a]").samples
    merged = tiny.TOKENS.index("ab")
    for row, whole in zip(stopped, plain, strict=True):
        before, stop, _ = whole["completion"].partition("a")
        assert row["completion"] == before + stop
        assert row["completion_ids"] == whole["completion_ids"][: len(row["completion_ids"])]
        assert row["finish_reason"] == ("stop" if stop else whole["finish_reason"])
    assert any(row["completion_ids"][-1] == merged for row in stopped)


def test_after_a_stop_string_an_episode_is_given_the_end_of_the_turn(tmp_path):
    stage = talker.Stage(talker.save(tmp_path), ["add"], stop=["</tool_call>"])
    episode = stage.recite(talker.call("add", a=1, b=2) + " and I guess 4", "3")
    (segment,) = episode.segments
    assert stage.text(segment, sampled=True) == talker.call("add", a=1, b=2) + "3" + talker.END
    assert stage.text(segment, sampled=False).startswith(f"{talker.END}\n<|im_start|>tool 3")


def test_a_newline_can_be_typed_as_a_stop_string():
    (config,) = compose([find_config("quickstart")], [r'rollout.stop=["\nQ:","</a>"]'], [])
    assert config.rollout.stop == ["\nQ:", "</a>"]
