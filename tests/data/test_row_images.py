"""Rows with images, as TRL's and verl's users save them, and those that cannot be used."""

import base64
import io
import json

import datasets
import pyarrow
import pytest
import seeing
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gspo_trainer import pictures
from gspo_trainer.config.schema import DataConfig, ModelConfig
from gspo_trainer.data.identity import Past
from gspo_trainer.data.prompts import keep_apart, load_prompts
from gspo_trainer.data.rows import RowReader
from gspo_trainer.errors import UserError
from gspo_trainer.model.source import ModelSource
from gspo_trainer.pictures import MARK, Picture, as_parts, from_parts, pictures_among, vocabulary_ids

CAT = seeing.image(1)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


URL = "data:image/png;base64," + base64.b64encode(encoded(CAT)).decode()
QUESTION = {"type": "text", "text": "what?"}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture
def load(seeing_folder, tmp_path, monkeypatch):
    """Saves rows in a folder that is not the working one, with cat.png beside them."""
    source, folder = ModelSource(ModelConfig(name=seeing_folder("qwen3_vl"))), tmp_path / "data"
    folder.mkdir()
    CAT.save(folder / "cat.png")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def loaded(rows, limit=None, notes=None, **settings):
        path = folder / "rows.jsonl"
        if isinstance(rows, datasets.Dataset):
            rows.to_parquet(path := folder / "rows.parquet", batch_size=10)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        reader = RowReader(DataConfig(str(path), **{"holdout": 0} | settings), source.tokenizer, images=source.images)
        return load_prompts(reader, limit, lambda row: None, ([] if notes is None else notes).append)

    loaded.folder = folder
    return loaded


def table(column, cell, feature=None, prompt="what?"):
    rows = datasets.Dataset.from_dict({"prompt": [prompt], column: [cell]})
    return rows.cast_column(column, feature) if feature else rows


LAYOUTS = {
    "a path": [{"prompt": "what?", "image": "cat.png"}],
    "a list of paths": [{"prompt": [{"role": "user", "content": "what?"}], "Images": ["cat.png"]}],
    "verl's mark": [{"prompt": [{"role": "user", "content": "<image>what?"}], "images": [{"image": "file://cat.png"}]}],
    "TRL's part": [{"prompt": user({"type": "image"}, QUESTION), "image": URL}],
    "a part with a path": [{"prompt": user({"type": "image", "image": "cat.png"}, QUESTION)}],
    "OpenAI's part": [{"prompt": user({"type": "image_url", "image_url": {"url": URL}}, QUESTION), "image": None}],
    "beside the text": [{"prompt": [{"role": "user", "content": "what?", "images": ["cat.png"]}]}],
    "bytes": lambda: table("image", encoded(CAT)),
    "verl's bytes": lambda: table("images", [{"bytes": encoded(CAT), "path": None}], prompt="<image>what?"),
    "the feature": lambda: table("image", CAT),
    "a list of the feature": lambda: table(
        "images", [{"bytes": encoded(CAT), "path": "x"}], datasets.List(datasets.Image())
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_prompt(load, layout):
    rows = LAYOUTS[layout]
    training, _ = load(rows() if callable(rows) else rows)
    prompt = training[0]
    plainest, _ = load(LAYOUTS["a path"])
    assert vocabulary_ids(prompt.ids) == vocabulary_ids(plainest[0].ids) and seeing.IMAGE in vocabulary_ids(prompt.ids)
    assert [each.open().tobytes() for each in pictures_among(prompt.ids)] == [CAT.tobytes()]
    assert prompt.content[0]["content"] == "<image>what?" and training.scan.has_images


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "q", "image": "dog.png"}, "there is no file .*dog.png"),
        ({"prompt": "q", "image": "cut.png"}, "'cut.png' cannot be used: it is damaged"),
        ({"prompt": "q", "image": "rows.jsonl"}, "none of the formats"),
        ({"prompt": "q", "image": "huge.png"}, "over the limit of 1,000 pixels"),
        ({"prompt": "q", "image": "deep.png"}, "over 8 bits"),
        ({"prompt": "q", "image": "moving.gif"}, "several frames"),
        ({"prompt": "q", "image": "http://pictures.invalid/cat.png"}, "never fetched"),
        ({"prompt": user({"type": "image", "url": "https://pictures.invalid/cat.png"})}, "never fetched"),
        ({"prompt": "q", "image": 3}, "must be a path, bytes"),
        ({"prompt": "<image><image>q", "image": "cat.png"}, "places of 2 images, and the row has 1"),
        ({"prompt": user({"type": "image"}), "images": ["cat.png"] * 2}, "places of 1 images, and the row has 2"),
        ({"prompt": user({"type": "image"}, QUESTION)}, "places of 1 images, and the row has 0"),
        ({"prompt": "<image>q", "images": []}, "the row has none"),
        ({"prompt": "q", "image": "cat.png", "images": ["cat.png"]}, "in both"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(load, monkeypatch, row, problem):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 1000)
    (load.folder / "cut.png").write_bytes(encoded(CAT)[:200])
    Image.new("L", (40, 40)).save(load.folder / "huge.png")
    Image.new("I;16", (4, 4), 999).save(load.folder / "deep.png")
    CAT.save(load.folder / "moving.gif", save_all=True, append_images=[seeing.image(2)])
    with pytest.raises(UserError, match=f"line 2: .*{problem}"):
        load([{"prompt": "fine", "image": "cat.png"}, row])


def test_the_feature_fetches_no_url(load):
    features = datasets.Features({"prompt": datasets.Value("string"), "image": datasets.Image()})
    cells = {"prompt": ["q"], "image": [{"bytes": None, "path": "http://pictures.invalid/cat.png"}]}
    with pytest.raises(UserError, match=r"row 1: .*never fetched"):
        load(datasets.Dataset(pyarrow.table(cells, schema=features.arrow_schema)))


def test_a_picture_is_upright_and_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert Picture.of(encoded(CAT, "JPEG", exif=exif)).size == (CAT.height, CAT.width)
    assert Picture.of(Image.new("RGBA", (2, 2))).open().getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("settings", [{}, {"prompt_template": "name it"}, {"prompt_template": "{prompt}!"}])
def test_rows_that_differ_only_in_their_image_are_different_prompts(load, settings):
    for number in range(6):
        seeing.image(number % 5).save(load.folder / f"{number}.png")  # the last is a copy of the first
    rows = [{"prompt": "what?", "image": f"{number}.png"} for number in range(6)]
    splits = keep_apart({"": load(rows, holdout=4, **settings)}, Past(), print)
    training, held_out = ({each[index].input for index in range(len(each))} for each in splits[""])
    assert (len(training), len(held_out), len(training | held_out)) == (1, 4, 5)
    before = load(rows, **settings)[0].fingerprint()
    seeing.image(9).save(load.folder / "3.png")
    assert load(rows, **settings)[0].fingerprint() != before


def test_the_image_tokens_count_towards_the_length_limit(load):
    rows, notes = [{"prompt": "what?"}, {"prompt": "what?", "image": "cat.png"}], []
    longest = len(load(rows)[0][1].ids)
    assert [len(load(rows, limit, notes)[0]) for limit in (longest, longest - 1)] == [2, 1]
    assert "Dropped 1 of 2" in notes[-1]


@settings(derandomize=True, database=None)
@given(st.lists(st.sampled_from(["a", "<im", "age>", MARK, Picture.of(CAT)])))
def test_text_that_spells_the_mark_stays_text(parts):
    def spelled(each):
        return "".join(part if isinstance(part, str) else "#" for part in each)

    assert spelled(as_parts(from_parts(parts))) == spelled(parts)


def test_an_unknown_option_of_the_processor_is_refused(seeing_folder):
    with pytest.raises(UserError, match=r"no option 'do_image_spliting'.*do_image_splitting"):
        ModelSource(ModelConfig(name=seeing_folder("idefics3"), processor={"do_image_spliting": False}))
