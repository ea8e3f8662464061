"""A shared token is computed once, in one pass or in several, and the gradient is the plain one."""

from itertools import groupby

import oracle
import pytest
import simulated_gpu
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import assert_matches_twin
from rig import DEVICE, RANKS, TEMPERATURE, Rig, group, made_up, tokens

from gspo_trainer.learn.batching import Batcher
from gspo_trainer.learn.passes import PassRunner
from gspo_trainer.model import attention
from gspo_trainer.model.packing import packed_layout
from gspo_trainer.model.tree import Subtree, common_prefix, prefix_tree, shared_tokens
from gspo_trainer.model.trunk import Trunk
from gspo_trainer.types import Episode, Group, ModelInput, Segment, Subgroup

pytestmark = pytest.mark.gpu
EXAMPLES = 6 if simulated_gpu.gpu else 15  # each takes seconds on that device
seeded = settings(derandomize=True, deadline=None, database=None)
MODELS = {
    "window": ("mistral", {}),
    "lora": ("qwen2", {"lora_rank": 4}),
    "delta net, checkpointed": ("qwen3_5_text", {"activation_checkpointing": True}),
    "soft cap, checkpointed": ("gemma2", {"activation_checkpointing": True}),
}


@st.composite
def trees(draw):
    """Each sequence opens with some of an earlier one, and its response starts anywhere: so prompts run through
    responses, responses open alike, and some sequences are equal."""
    sequences, batch = [tokens(40)], []
    for index in range(draw(st.integers(2, 9))):
        earlier = draw(st.sampled_from(sequences))
        ids = earlier[: draw(st.integers(0, len(earlier)))] + tokens(draw(st.integers(0, 12)), index)
        ids = ids[:70] if len(ids) > 1 else earlier
        sequences.append(ids)
        cut = len(ids) - draw(st.integers(1, min(len(ids) - 1, 15)))
        batch.append(Subgroup(ModelInput(ids[:cut]), [made_up(ids[cut:])]))
    return batch


@pytest.fixture(scope="module", params=MODELS)
def rig_and_twin(zoo_folder, request):
    model_type, options = MODELS[request.param]
    rig = Rig(zoo_folder(model_type), **options)
    assert rig.policy.fast_paths.shared_prompt
    return rig, rig.twin()


def runner(rig, budget, **options):
    return PassRunner(Batcher(1, budget, True, True, **options), RANKS.trainers, rig.policy, None, None)


def tokens_fed(rig, budget, groups, **options):
    """The size of each pass through the model."""
    sizes = []
    embedding = rig.policy.model.get_input_embeddings()
    passes = runner(rig, budget, **options)
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())), torch.no_grad():
        passes.run(passes.planned_as_one(groups), lambda batch: rig.policy(batch.subgroups, 1.0))
    return sizes


@settings(seeded, max_examples=200)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7)))
def test_the_row_has_each_distinct_prefix_once(drawn):
    tree = prefix_tree([ModelInput(each) for each in drawn])
    assert len(tree.ids) == len({tuple(ids[: end + 1]) for ids in drawn for end in range(len(ids))})
    assert [[tree.ids[index] for run in path for index in run] for path in tree.paths] == drawn
    some = Subtree()
    for count, (own, path) in enumerate(zip(drawn, tree.paths, strict=True)):
        shared = [common_prefix(ModelInput(own), ModelInput(earlier)) for earlier in drawn[:count]]
        assert [shared_tokens(path, earlier) for earlier in tree.paths[:count]] == shared
        assert some.shared_with(path) == max(shared, default=0)
        some.add(path)
    assert some.size == len(tree.ids)


@settings(seeded, max_examples=EXAMPLES)
@given(trees(), st.sampled_from([0, 400, 1 << 19]), st.data())
def test_any_tree_with_any_clipped_responses_has_the_plain_gradient(rig_and_twin, batch, call_cost, data):
    live = data.draw(st.lists(st.booleans(), min_size=len(batch), max_size=len(batch)).filter(any))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"CPU_CALL_COST": call_cost, "GPU_CALL_COST": call_cost, "KEY_COST": 1}.items():
            patch.setattr(attention, name, value)
        assert_matches_twin(*rig_and_twin, batch, live)


@settings(seeded, max_examples=EXAMPLES)
@given(trees(), st.integers(1, 60))
def test_any_tree_in_several_passes_has_the_plain_gradient(rig_and_twin, batch, budget):
    rig, twin = rig_and_twin
    groups = [group(subgroup.prompt.ids, subgroup.responses) for subgroup in batch]
    advantages = [[(-1.0) ** index * (1 + index)] for index in range(len(batch))]
    for model in (rig.model, twin):
        model.zero_grad()
    for subgroup, (advantage,) in zip(batch, advantages, strict=True):
        (
            advantage * oracle.logprobs(twin, subgroup.prompt.ids, subgroup.responses[0].ids, TEMPERATURE).sum()
        ).backward()

    def train(micro_batch):
        logprobs = rig.policy(micro_batch.subgroups, TEMPERATURE)
        (logprobs.sum(1) @ torch.tensor(micro_batch.advantages, device=DEVICE)).backward()

    passes = runner(rig, budget)
    passes.run(passes.planned(groups, advantages)[0], train)
    assert oracle.relative_error(oracle.gradients(rig.model), oracle.gradients(twin)) < 2e-5
    assert rig.policy.trunk is None


def test_half_precision_on_a_trunk_has_the_gradient_of_one_pass(zoo_folder):
    """On a GPU, through the flash kernel."""
    rig, groups, advantages = Rig(zoo_folder("mistral"), "fp16"), classification(40), [[1.0, 0.5, -1.0]] * 6
    (whole, _), (on_trunk, _) = (rig.update(groups, advantages, micro_batch_tokens=size) for size in (1000, 50))
    assert oracle.relative_error(on_trunk, whole) < 4 * 2**-11 and not rig.kernel_faults


def classification(opening, prompts=6):
    """Prompts of an opening and 5 tokens, each with two equal responses and another, of 4 tokens."""
    return [
        group([*tokens(opening), number, *tokens(4, number)], [made_up([first, 1, 2, 3]) for first in (4, 4, 5)])
        for number in range(prompts)
    ]


@pytest.mark.parametrize("budget", [1000, 120, 40], ids=["one pass", "several", "an opening longer than a pass"])
def test_an_opening_and_equal_responses_are_fed_once(zoo_folder, budget):
    sizes = tokens_fed(Rig(zoo_folder("llama")), budget, classification(80))
    assert sum(sizes) <= 80 + 6 * (5 + 2 * 3) + len(sizes) - 1  # a pass may repeat a prompt's last token
    assert len(sizes) == 1 if budget == 1000 else max(sizes[1:]) <= budget // 2


def computed_tokens(budget, groups):
    """By the plan alone, for sizes that no test could run."""
    batcher = Batcher(1, budget, True, True)
    ((minibatch,),) = batcher.plan(groups, [[1.0] * len(each.episodes) for each in groups])
    total = 0
    for openings, batches in groupby(minibatch.micro_batches, key=lambda batch: batch.trunk):
        trunk = Trunk(openings) if openings else None
        total += len(trunk.tree.ids) if trunk else 0
        for batch in (part for planned in batches for part in batcher.split(planned)):
            layout = packed_layout(batch.subgroups, lambda _, spans: {"attend": None, "spans": spans}, trunk)
            total += sum(span.length for span in layout.inputs["spans"])
    return total


@pytest.mark.parametrize(
    ("budget", "opening", "prompts", "own", "length", "most"),
    [(1638, 0, 1, 2000, 50, 1.01), (1638, 0, 8, 1000, 100, 1.01), (1536, 4000, 16, 300, 50, 1.4)],
    ids=["one long prompt", "long prompts that differ", "more questions than a trunk holds"],
)
def test_long_prompts_are_computed_about_once(budget, opening, prompts, own, length, most):
    groups = [
        group([0] * opening + [1 + number] * own, [made_up([sample] * length) for sample in range(8)])
        for number in range(prompts)
    ]
    assert computed_tokens(budget, groups) <= most * (opening + prompts * (own + 8 * (length - 1)))


def test_short_responses_give_their_long_prompt_no_mask():
    sequences = [ModelInput([0] * 600 + [1 + sample] * 8) for sample in range(8)]
    attend = attention.PackedAttention(prefix_tree(sequences).spans, torch.device("cpu"))
    states = torch.zeros(1, 1, 600 + 8 * 8, 4)
    attend(None, states, states, states, attention.AttentionOptions(1.0, None, None))
    assert 0 < sum(mask.numel() for mask in attend._biases.values()) <= 7 * 8 * (600 + 8 * 8)


def test_without_trunks_each_pass_has_the_opening(zoo_folder):
    sizes = tokens_fed(Rig(zoo_folder("llama")), 120, classification(80), trunks=False)
    assert len(sizes) > 1 and all(80 < size <= 120 for size in sizes)


def test_the_tokens_of_a_rewritten_history_grow_as_its_turns_do(zoo_folder):
    def episode(turns):
        """Each turn adds 3 tokens to the history, which drops the 4 of its reply."""
        history = tokens(3 * turns)
        prompts = [ModelInput(history[: 3 * turn + 3]) for turn in range(turns)]
        segments = [Segment(prompt, made_up(tokens(4, turn + 1))) for turn, prompt in enumerate(prompts)]
        return [Group(group([1], []).prompt, [Episode(segments, "", False)])]

    rig = Rig(zoo_folder("llama"))
    few, many = (sum(tokens_fed(rig, 40, episode(turns))) for turns in (4, 40))
    assert few == 4 * 6 and many <= 40 * (6 + 1)  # a pass on a trunk computes the last token of its prompts itself
