"""With images, the sampler's log-probs and the gradient are those of the model's own forward from pixels."""

import pickle
from functools import cache

import oracle
import pytest
import seeing
import torch
from rig import DEVICE, ROOMY, TEMPERATURE, Rig, weights

from gspo_trainer.config.schema import DataConfig
from gspo_trainer.data.rows import RowReader
from gspo_trainer.model import vision
from gspo_trainer.pictures import pictures_among, vocabulary_ids
from gspo_trainer.types import Request, Subgroup

pytestmark = pytest.mark.gpu
CAT, DOG, WIDE = seeing.image(1), seeing.image(2), seeing.image(3, width=24, height=8)
# The first two differ only in their image, and the fourth opens as the first does.
ROWS = [
    {"prompt": "what is <image>?", "image": CAT},
    {"prompt": "what is <image>?", "image": DOG},
    {"prompt": "what is 2?"},
    {"prompt": "what is <image> to <image>?", "images": [CAT, WIDE]},
]
ADVANTAGES = [[1.0, -0.5], [-1.0, 0.7], [0.5, -0.3], [0.4, -0.9]]


def seeing_rig(folder, *arguments, **settings):
    rig = Rig(folder, *arguments, vision=True, **settings)
    rig.reader = RowReader(DataConfig(), rig.source.tokenizer, images=rig.source.images)
    return rig


def sample(rig, budget=ROOMY):
    asked = [Request(rig.reader.prompt(row).input, [2 * index, 2 * index + 1]) for index, row in enumerate(ROWS)]
    return rig.sample(asked, 6, budget=budget)


def own_logprobs(rig, twin, prompt, response):
    images = [picture.open() for picture in pictures_among(prompt.ids)]
    ids = vocabulary_ids(prompt.ids) + response.ids
    return seeing.logprobs(twin, rig.source.images.processor, ids, images, len(prompt.ids), TEMPERATURE)


def assert_exact(rig, groups, limit=3e-5, **settings):
    twin = rig.twin(seeing.load(rig.folder, DEVICE))
    for group, advantages in zip(groups, ADVANTAGES, strict=True):
        for response, advantage in zip(group.responses, advantages, strict=True):
            expected = own_logprobs(rig, twin, group.prompt, response)
            assert response.sampler_logprobs == pytest.approx(expected.tolist(), abs=10 * limit)
            (advantage * expected.mean() / 8).backward()
    moved, _ = rig.update(groups, ADVANTAGES, **settings)
    assert oracle.relative_error(moved, oracle.gradients(twin)) < limit
    return moved


@pytest.fixture(scope="module")
def rig_of(seeing_folder):
    return cache(lambda model_type: seeing_rig(seeing_folder(model_type)))


@pytest.mark.parametrize("model_type", seeing.FAMILIES)
def test_each_family_is_exact_on_the_fast_path_in_one_pass_and_on_trunks(rig_of, model_type):
    rig = rig_of(model_type)
    assert rig.policy.fast_paths.shared_cache and not rig.plain_because and not rig.kernel_faults
    groups = sample(rig, ROOMY._replace(burst=4, block_size=ROOMY.block_size if DEVICE.type == "cuda" else 4))
    assert groups[0].responses[0].sampler_logprobs[0] != groups[1].responses[0].sampler_logprobs[0]
    for budget in (2048, 24):
        moved = assert_exact(rig, groups, micro_batch_tokens=budget)
    assert not any("vis" in name or ("proj" in name and "layers" not in name) for name in moved)


@pytest.mark.parametrize("model_type", seeing.FAMILIES)
def test_a_prompt_has_the_ids_that_the_processor_gives(rig_of, model_type):
    rig = rig_of(model_type)
    parts = [{"type": "text", "text": "what is "}, {"type": "image"}, {"type": "text", "text": " to "}]
    messages = [{"role": "user", "content": [*parts, {"type": "image"}, {"type": "text", "text": "?"}]}]
    processor = rig.source.images.processor
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    expected = processor(text=[text], images=[[CAT, WIDE]], add_special_tokens=False)["input_ids"][0]
    prompt = rig.reader.prompt(ROWS[3]).input
    assert vocabulary_ids(prompt.ids) == list(expected)
    sent = pickle.loads(pickle.dumps(prompt))  # as ranks send it
    assert sent == prompt and [each.open().tobytes() for each in pictures_among(sent.ids)] == [
        CAT.tobytes(),
        WIDE.tobytes(),
    ]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_vl", {"train_vision": True, "activation_checkpointing": True}),
        ("llava", {"train_vision": True, "lora_rank": 2}),
        ("idefics3", {"lora_rank": 2, "lora_targets": ["q_proj", "v_proj"], "image_cache_gb": 0}),
        ("qwen2_5_vl", {"fast_paths": False}),
        ("gemma3", {"fast_paths": False, "train_vision": True}),
    ],
    ids=str,
)
def test_it_is_exact_with_other_features(seeing_folder, model_type, settings):
    rig = seeing_rig(seeing_folder(model_type), **settings)
    moved = assert_exact(rig, sample(rig), micro_batch_tokens=40)
    assert any(change.any() for name, change in moved.items() if "vis" in name) == settings.get("train_vision", False)
    assert any("vis" in name for name in weights(rig.model)) == settings.get("train_vision", False)


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_half_precision_is_near(tmp_path, model_type):
    rig = seeing_rig(seeing.save(tmp_path, model_type, {"rms_norm_eps": 0.01}), "fp16")
    assert not rig.kernel_faults and not rig.plain_because
    assert_exact(rig, sample(rig, ROOMY._replace(burst=4)), limit=0.02, clip_low=0.9, clip_high=9)


def test_a_picture_is_encoded_once_and_the_text_before_it_is_shared(seeing_folder):
    rig, encoded = seeing_rig(seeing_folder("llava")), []
    for policy in (rig.policy, rig.snapshot.old_policy):
        policy.model.base_model.vision_tower.register_forward_hook(lambda *_: encoded.append(1))
    groups = sample(rig)
    rig.update(groups, ADVANTAGES, minibatches=2, kl_coef=0.1, micro_batch_tokens=30)
    assert len(encoded) == 3
    cat, dog = (Subgroup(group.prompt.input, [group.responses[0].first(1)]) for group in groups[:2])
    opening = len("<s>user: what is ") - 2
    assert rig.policy.layout([cat, dog]).inputs["input_ids"].numel() == 2 * len(cat.prompt.ids) - opening


def test_the_features_keep_to_their_limit(seeing_folder):
    rig = seeing_rig(seeing_folder("llava"), image_cache_gb=2.5 * 16 * 32 * 4 / 2**30)
    sample(rig)
    assert len(rig.policy.vision._features) == 2


@pytest.mark.parametrize("fast_paths", [True, False])
def test_an_image_token_is_never_sampled_however_likely(seeing_folder, fast_paths):
    rig = seeing_rig(seeing_folder("qwen3_vl"), fast_paths=fast_paths)
    with torch.no_grad():
        direction = rig.policy.head.weight[5] * 100
        rig.policy.head.weight[seeing.IMAGE], rig.policy.head.weight[seeing.VIDEO] = direction, -direction
    groups = sample(rig)
    assert not {seeing.IMAGE, seeing.VIDEO} & {
        token for group in groups for each in group.responses for token in each.ids
    }
    _, metrics = rig.update(groups, ADVANTAGES, entropy_coef=0.1)
    assert metrics["sampler/gap"] < 1e-4 and 0 < metrics["optim/grad_norm"] < torch.inf


def test_start_up_catches_a_wrong_guess_about_images(seeing_folder, monkeypatch):
    monkeypatch.setattr(vision.Vision, "shift", lambda *_: 0)
    rig = seeing_rig(seeing_folder("qwen3_vl"))
    assert "with an image differs" in rig.plain_because and not rig.policy.fast_paths.shared_prompt
