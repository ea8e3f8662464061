"""What the GPU path costs, counted on the simulated device."""

from contextlib import ExitStack, contextmanager

import pytest
import tiny
import torch
import zoo
from faults import needs_paging, unexpected
from rig import ROOMY, Rig, generate, group, requests, subgroups

from gspo_trainer.engines.native.decoder import Decoder
from gspo_trainer.engines.native.engine import NativeEngine
from gspo_trainer.model import experts
from gspo_trainer.model.kernels import Kernel
from gspo_trainer.model.loading import DTYPES
from gspo_trainer.types import SamplingParams, TopKTopP

BURSTS = ROOMY._replace(burst=16)
KL_PASSES = 2  # `update/kl` takes a forward pass over one response before the updates, and one after them
CASES = {
    "dense": ("qwen2", "fp16", {}),
    "lora": ("llama", "bf16", {"lora_rank": 4, "activation_checkpointing": True}),
    "qlora": ("llama", "fp16", {"lora_rank": 4, "quantize": True}),
    "soft caps": ("gemma2", "bf16", {}),
    "gpt2": ("gpt2", "fp16", {}),
    "experts in fp16": ("qwen3_moe", "fp16", {}),
    "experts in bf16": ("qwen3_moe", "bf16", {}),
    "fp32 router": ("deepseek_v3", "fp16", {}),
}


@pytest.fixture(params=CASES)
def rig(request, gpu, zoo_folder):
    model_type, precision, settings = CASES[request.param]
    return Rig(zoo_folder(model_type), precision, **settings)


def made_up_groups(*shapes):
    return [group(subgroup.prompt.ids, subgroup.responses) for subgroup in subgroups(*shapes)]


@contextmanager
def counting_in_layers(gpu, policy):
    """A tally for each forward and each backward pass through the layers, from the first to the last."""
    tallies, open_tally = [], ExitStack()
    first, last = policy.layers[0], policy.layers[-1]

    def start(*_):
        tallies.append(open_tally.enter_context(gpu.counting()))

    def start_forward(layer, inputs):
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: open_tally.close())
        start()

    def end_forward(layer, inputs, output):
        open_tally.close()
        if output.requires_grad:
            output.register_hook(start)

    with first.register_forward_pre_hook(start_forward), last.register_forward_hook(end_forward), open_tally:
        yield tallies


def unintended_fp32_products(tally):
    """Rotary angles are an outer product of positions, and DeepSeek's router asks for fp32 by name."""
    products = [launch for launch in tally.products if launch.dtype == torch.float32]
    return [each for each in products if each.shapes[0][-1] != 1 and not any(zoo.EXPERTS in s for s in each.shapes)]


def test_a_decode_step_has_no_sync_and_as_many_launches_for_96_rows_as_for_6(rig, gpu, monkeypatch):
    steps, step = [], Decoder.step

    def counted(decoder, burst):
        with gpu.counting() as tally:
            step(decoder, burst)
        if not gpu.capturing:
            steps.append((burst.shape.rows, len(tally.launches), len(tally.syncs)))

    monkeypatch.setattr(Decoder, "step", counted)
    for group_size in (2, 32):
        rig.sample(requests((9, 2, 14), group_size), 3, budget=BURSTS)
    assert {rows for rows, _, _ in steps} == {16, 96}
    assert {(launches, syncs) for _, launches, syncs in steps} == {(steps[0][1], 0)}


@needs_paging
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_a_layer_of_a_decode_step_takes_at_most_25_launches(tmp_path, gpu, model_type):
    launches = []
    for layers in (1, 2):
        engine = NativeEngine(
            Rig(zoo.save(tmp_path / str(layers), model_type, num_hidden_layers=layers), "fp16").snapshot, BURSTS
        )
        rollout = requests((9,), 8), SamplingParams(4, 1.0, frozenset())
        generate(engine, *rollout)  # records the graph
        with gpu.counting() as tally:
            generate(engine, *rollout)
        launches.append(sum(launch.replayed for launch in tally.launches) / 3)
    assert 10 < launches[1] - launches[0] <= 25


def test_weights_are_rounded_once_for_all_the_passes_of_an_update(zoo_folder, gpu):
    rig, roundings = Rig(zoo_folder("llama"), "fp16"), []
    for pass_tokens in (2048, 1):
        learner = rig.learner(micro_batch_tokens=pass_tokens)
        with gpu.counting() as tally:
            learner.update(1, made_up_groups((9, [5] * 4)), [[1.0] * 4])
        roundings.append(sum(launch.name == "aten.bitwise_and_" for launch in tally.launches))
    assert roundings == [(1 + KL_PASSES) * len(rig.policy.dithered_weights())] * 2


def test_the_host_looks_once_a_burst(zoo_folder, gpu):
    engine, syncs = NativeEngine(Rig(zoo_folder("llama"), "fp16").snapshot, BURSTS), []
    for new_tokens in (5, 17, 18):  # the first comes from the prefill
        rollout = requests((9,), 8), SamplingParams(new_tokens, 1.0, frozenset())
        generate(engine, *rollout)  # records the graph
        with gpu.counting() as tally:
            generate(engine, *rollout)
        syncs.append(len(tally.syncs))
    assert syncs[0] == syncs[1] < syncs[2]


def test_top_p_is_replayed_from_a_graph_and_sorts_nothing(zoo_folder, gpu):
    rig = Rig(zoo_folder("llama"))
    engine, rollout = NativeEngine(rig.snapshot, BURSTS), requests((9,), 4)
    with gpu.counting() as tally:
        narrow = generate(engine, rollout, SamplingParams(6, 1.0, frozenset(), TopKTopP(None, 1e-6)))
    assert Kernel.CUDA_GRAPHS in rig.kernels
    assert "aten.scatter_add_" in {launch.name for launch in tally.launches if launch.replayed}
    assert not {"aten.topk", "aten.sort"} & {launch.name for launch in tally.launches}
    assert narrow == generate(engine, rollout, SamplingParams(6, 0, frozenset()))


def test_a_layer_has_no_sync_and_as_many_launches_for_24_responses_as_for_4(rig, gpu):
    counts = []
    for responses in (4, 24):
        with counting_in_layers(gpu, rig.policy) as tallies:
            rig.update(made_up_groups((9, [5] * responses)), [[1.0] * responses])
        assert len(tallies) == 3 + KL_PASSES  # finding the routers, then forward and backward
        # With LoRA no gradient leaves the first layer, so the backward tally runs on into the optimizer's step.
        in_layers = tallies if rig.model.get_input_embeddings().weight.requires_grad else tallies[:3]
        assert [tally.syncs for tally in in_layers] == [[]] * len(in_layers)
        counts.append([len(tally.launches) for tally in in_layers])
    assert counts[0] == counts[1]


def test_many_tokens_pass_through_experts_with_no_sync_either(zoo_folder, gpu):
    rig = Rig(zoo_folder("mixtral"), "fp16")
    rig.kernels.enabled.remove(Kernel.TRITON_PRODUCT)  # so that they take padded tiles
    with counting_in_layers(gpu, rig.policy) as tallies:
        rig.update(made_up_groups((9, [experts.FEW_TOKENS // 4] * 5)), [[1.0] * 5])
    assert [tally.syncs for tally in tallies] == [[]] * (3 + KL_PASSES)


def test_a_half_precision_step_has_no_other_fp32_product(rig, gpu):
    with gpu.counting() as tally:
        groups = rig.sample(requests(group_size=2), 4, budget=BURSTS)
        rig.update(groups, [[1.0, -1.0]] * 4, minibatches=2, kl_coef=0.1)
    assert not unintended_fp32_products(tally)
    assert tally.flop_by_type().keys() <= {DTYPES[rig.precision], torch.float32}
    assert tally.flop_by_type()[DTYPES[rig.precision]] > 10 * tally.flop_by_type()[torch.float32]


@pytest.mark.parametrize("settings", [{"fast_paths": False}, {"lora_rank": 4, "lora_targets": ["q_proj", "lm_head"]}])
def test_the_plain_path_has_no_fp32_product_and_builds_no_cudnn_plan(zoo_folder, gpu, settings):
    rig = Rig(zoo_folder("mixtral"), "fp16", **settings)
    gpu.cudnn_plans.clear()
    with gpu.counting() as tally:
        rig.update(rig.sample(requests(group_size=2), 4), [[1.0, -1.0]] * 4)
    assert not [each for each in tally.products if each.dtype == torch.float32 and each.shapes[0][-1] != 1]
    assert not gpu.cudnn_plans


@pytest.mark.parametrize(("checkpointing", "products"), [(False, 3), (True, 4)])
def test_the_head_costs_three_products_unless_memory_is_short(zoo_folder, gpu, checkpointing, products):
    rig = Rig(zoo_folder("llama"), "fp16", activation_checkpointing=checkpointing)
    learner = rig.learner()
    with gpu.counting() as tally:
        learner.update(1, made_up_groups((9, [5] * 4)), [[1.0] * 4])
    head = [each.flop for each in tally.products if any(len(tiny.TOKENS) in shape for shape in each.shapes)]
    a_response = 2 * 5 * rig.policy.head.weight.numel()
    assert head == [a_response, *[4 * a_response] * products, a_response]  # between the passes for `update/kl`


def test_qlora_attends_in_half_precision_through_the_flash_kernel(zoo_folder, gpu):
    rig = Rig(zoo_folder("llama"), "bf16", lora_rank=4, quantize=True)
    assert not unexpected(rig.kernel_faults) and not rig.model.use_kernels
    rig.sample(budget=BURSTS)
    config = rig.model.config
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert rig.engine.decoder.cache.block_bytes == 2 * values * BURSTS.block_size
