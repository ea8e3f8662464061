"""Each fast path of the training pass against the model's own forward, in values and gradients."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import UNEVEN, assert_matches_twin
from rig import DEVICE, TEMPERATURE, Rig, made_up, subgroups
from torch.utils.flop_counter import FlopCounterMode

from gspo_trainer.model import head
from gspo_trainer.model.kernels import Kernel, Kernels
from gspo_trainer.model.policy import FastPaths
from gspo_trainer.runtime import cpu
from gspo_trainer.types import ModelInput, Subgroup

PATHS = {"plain": FastPaths(), "chunked head": FastPaths(True), "shared prompt": FastPaths(True, True, True)}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
def test_each_path_matches_a_sequence_on_its_own(zoo_folder, monkeypatch, model_type, path):
    """GPT-2's absolute positions would show a row being shifted by a longer neighbour."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * len(tiny.TOKENS))
    rig = Rig(zoo_folder(model_type))
    rig.snapshot.use(PATHS[path])
    assert_matches_twin(rig, rig.twin(), UNEVEN)


@pytest.fixture(scope="module", params=[("mistral", 0), ("qwen2", 4)], ids=["full", "lora"])
def rig_and_twin(zoo_folder, request):
    model_type, lora_rank = request.param
    rig = Rig(zoo_folder(model_type), lora_rank=lora_rank)
    assert rig.policy.fast_paths.shared_prompt
    return rig, rig.twin()


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 50), st.lists(st.integers(1, 50), min_size=1, max_size=3)), min_size=1, max_size=3
    ),
    st.data(),
)
def test_any_packing_with_any_clipped_responses_matches(rig_and_twin, shapes, data):
    count = sum(len(lengths) for _, lengths in shapes)
    live = data.draw(st.lists(st.booleans(), min_size=count, max_size=count).filter(any))
    assert_matches_twin(*rig_and_twin, subgroups(*shapes), live)


def test_the_fast_paths_save_the_work_that_they_promise(zoo_folder):
    policy, batch = Rig(zoo_folder("llama")).policy, subgroups((20, (11, 11, 11, 11)))
    assert policy.layout(batch).inputs["input_ids"].numel() == 20 + 4 * 10

    def backward_products(live):
        loss = policy(batch, 1.0)[live].sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    # The head's two backward products leave out the tokens of a response with no gradient.
    saved = backward_products([True] * 4) - backward_products([True, False, False, False])
    assert saved == 2 * 2 * policy.head.weight.numel() * 3 * 11


def test_a_cpu_leaves_clipped_responses_out_of_every_backward_product(zoo_folder, monkeypatch):
    monkeypatch.setattr(cpu, "SMALL", 0)
    monkeypatch.setattr(cpu, "onednn_beats_mkl", lambda: False)  # whose products the counter does not know
    rig, products = Rig(zoo_folder("llama")), []
    for live in ([True] * 7, [True, False, False, False, True, False, True]):
        rig.policy.zero_grad()
        assert_matches_twin(rig, rig.twin(), UNEVEN, live)
        loss = rig.policy(UNEVEN, 1.0)[live].sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        products.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    # Of 134 tokens, 53 belong to responses with no gradient.
    assert products[1] < 0.61 * products[0] or DEVICE.type == "cuda"


@pytest.mark.parametrize(("model_type", "lora_rank"), [("llama", 0), ("llama", 4), ("qwen3_5_text", 0)])
def test_activation_checkpointing_recomputes_layers_and_changes_nothing(zoo_folder, model_type, lora_rank):
    rig, calls = Rig(zoo_folder(model_type), lora_rank=lora_rank, activation_checkpointing=True), []
    rig.policy.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert_matches_twin(rig, rig.twin(), UNEVEN, [True, False, True, False, False, False, True])
    assert len(calls) == 2


@pytest.mark.parametrize("kept_tokens", [0, 5, 8])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_the_chunked_head_with_a_bias_in_float64(monkeypatch, cap, kept_tokens):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 3 * 11)
    torch.manual_seed(0)
    layer = torch.nn.Linear(5, 11, dtype=torch.float64, device=DEVICE)
    hidden = torch.randn(8, 5, dtype=torch.float64, device=DEVICE, requires_grad=True)
    targets, grad = torch.randint(11, (8,), device=DEVICE), hidden.new_tensor([1, 0, -2, 3, 0, 0, 0.5, 1])
    logits = layer(hidden) * 1.7
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected = (logits / TEMPERATURE).log_softmax(-1)[range(8), targets]

    transform = head.LogitTransform(1.7, cap).at(TEMPERATURE)
    actual = head.ChunkedHead(layer.weight.detach(), transform, Kernels(), 11 * kept_tokens).logprobs(
        hidden, targets, layer
    )

    inputs = hidden, layer.weight, layer.bias
    torch.testing.assert_close(
        (actual, *torch.autograd.grad(actual, inputs, grad)),
        (expected, *torch.autograd.grad(expected, inputs, grad)),
        atol=1e-13,
        rtol=0,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_the_fp16_head_rounds_only_its_factors_whatever_the_size_of_the_gradient(monkeypatch, size):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1000)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(64, 500).half().float().to(DEVICE), (5 * torch.randn(40, 64)).half().float()
    hidden = hidden.to(DEVICE).requires_grad_()
    targets, grad = torch.randint(500, (40,)).to(DEVICE), size * torch.randn(40).to(DEVICE)
    kernels = Kernels({Kernel.WIDE_HEAD}, on_failure=pytest.fail)
    chunked = head.ChunkedHead(layer.weight.detach().half(), head.LogitTransform(1.0, None), kernels, 500 * 20)
    actual = chunked.logprobs(hidden, targets, layer)
    expected = layer(hidden).log_softmax(-1)[range(40), targets]

    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)  # fp16 logits would be off by 4e-3
    inputs = hidden, layer.weight, layer.bias
    for ours, exact in zip(*(torch.autograd.grad(each, inputs, grad) for each in (actual, expected)), strict=True):
        assert (ours - exact).double().norm() / exact.double().norm() < 2**-11


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1,), (5, 1), (1, 70)])
def test_prepacked_widened_and_tiled_products_round_once(monkeypatch, dtype, shape):
    monkeypatch.setattr(cpu, "TILE", 8)
    torch.manual_seed(0)
    weight, rows = torch.randn(37, 24, device=DEVICE).to(dtype), torch.randn(*shape, 24, device=DEVICE).to(dtype)
    expected = (rows.double() @ weight.double().T).to(dtype)
    torch.testing.assert_close(cpu.frozen_product(weight)(rows), expected)
    torch.testing.assert_close(cpu.product(rows, weight.T), expected)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("pad_token", ["</s>", None])
def test_the_stop_token_is_trained_and_one_in_the_prompt_is_seen(tmp_path, pad_token, path):
    tokenizer = tiny.tokenizer(pad_token=pad_token)
    rig = Rig(tiny.save(tmp_path, tokens=tokenizer, pad_token_id=tokenizer.pad_token_id))
    rig.snapshot.use(PATHS[path])
    responses = [made_up([tiny.EOS]), made_up([7, 8, 9, tiny.EOS])]
    assert_matches_twin(rig, rig.twin(), [Subgroup(ModelInput([tiny.EOS, 5, tiny.EOS, 6]), responses)])


def test_a_word_sampled_in_two_pieces_is_trained_as_two(zoo_folder):
    rig = Rig(zoo_folder("llama"))
    ids = rig.source.tokenizer.convert_tokens_to_ids(["a", "b"])
    assert len(rig.source.tokenizer.encode(rig.source.tokenizer.decode(ids))) == 1
    assert_matches_twin(rig, rig.twin(), [Subgroup(ModelInput([5]), [made_up(ids)])])
