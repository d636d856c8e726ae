"""examples/dpo_vision.py, through its command line."""

import functools
import json
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset, List, load_dataset
from datasets import Image as ImageFeature
from helpers import ROOT, run
from PIL import Image, ImageColor
from tiny import BOS, END, EOS, LETTERS, SPECIAL, make_tokenizer, save
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from variant_support import Case, write_splits

from examples import pictures

SCRIPT = ROOT / "examples/dpo_vision.py"
MARKS = [*SPECIAL, "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<soft>", "<eoi>"]
IMAGE, SOFT = MARKS.index("<image>"), MARKS.index("<soft>")
PARTS = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
# One template writes BOS, and ends a message with a marker and a newline. The other writes neither.
MARKED = "<bos>{% for m in messages %}<|start|>{{ m.role[0] }}:" + PARTS + "<|end|>\n{% endfor %}"
MARKED += "{% if add_generation_prompt %}<|start|>a:{% endif %}"
BARE = "{% for m in messages %}{{ m.role[0] }}:" + PARTS + " {% endfor %}{% if add_generation_prompt %}a:{% endif %}"


def make_family(family):
    """A model with dropout and its processor, whose tokenizer adds BOS and pads with EOS, on the left."""
    tokenizer = make_tokenizer(LETTERS + "<>_", add_bos=True, special=MARKS)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # the second is what gets saved
    layers = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    layers |= dict(attention_dropout=0.1, initializer_range=0.2)
    text = layers | dict(vocab_size=len(tokenizer), num_key_value_heads=2, head_dim=8, bos_token_id=BOS, pad_token_id=0)
    vision = layers | dict(image_size=16, patch_size=8)
    if family == "idefics3":  # it cuts an image into tiles, so the number of tokens depends on the shape
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=1, chat_template=MARKED)
        shape = dict(image_token_id=IMAGE, scale_factor=2, pad_token_id=0)
    elif family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        options = dict(patch_size=8, vision_feature_select_strategy="default", num_additional_image_tokens=1)
        processor = transformers.LlavaProcessor(images, tokenizer, chat_template=BARE, **options)
        shape = dict(image_token_index=IMAGE, vision_feature_layer=-1)
    else:  # Gemma 3 reads token types, and its image tokens see each other both ways
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer,
            extra_special_tokens=dict(boi_token="<image>", image_token="<soft>", eoi_token="<eoi>"),
            **dict(bos_token="<bos>", eos_token="<eos>", pad_token="<eos>"),
        )
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(images, tokenizer, chat_template=MARKED, image_seq_length=4)
        shape = dict(image_token_index=SOFT, mm_tokens_per_image=4)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, initializer_range=0.2, **shape)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():  # Gemma's projection of the images starts at 0
        weight.data += 0.05 * torch.randn_like(weight)
    return model, processor


def message(role, *parts):
    content = [{"type": "image", "text": None} if part is ... else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


def make_row(sizes, parts, chosen="ab", rejected="cdc", earlier=()):
    """In `parts`, ... stands for an image."""
    noise = [np.random.default_rng(size).integers(0, 256, (*size, 3), dtype=np.uint8) for size in sizes]
    row = {"images": [Image.fromarray(pixels) for pixels in noise], "prompt": [*earlier, message("user", *parts)]}
    return row | {"chosen": [message("assistant", chosen)], "rejected": [message("assistant", rejected)]}


TRAIN = [
    make_row([(20, 20)], [..., "ef"]),
    make_row([], ["efg"], "a", "dd"),
    make_row([(9, 40), (33, 12)], [..., "e", ..., "gh"], "bbab"),
    make_row([], ["h"], "ba", "c"),
    make_row([(7, 30)], ["fg", ...], earlier=[message("user", "e"), message("assistant", "b")]),
    make_row([(50, 11)], ["hgfe" * 9, ..., "ef" * 9], "ab" * 9),
    make_row([(5, 5)], [..., "g"], "b", "d"),
]
TEST = [make_row([(12, 10 + i)], [..., "fe"], "ab"[i % 2] * (i + 1)) for i in range(4)] + [make_row([], ["e"])]


def plain_logp(processor, end, model, row, side):
    """The prompt as generation would encode it, then one token a letter, and the end token."""
    images = iter(row["images"])
    chat = json.loads(json.dumps(row["prompt"]))
    parts = [part for turn in chat for part in turn["content"]]
    for part in parts:
        if part["type"] == "image":
            part["image"] = next(images)

    options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
    inputs = processor.apply_chat_template(chat, **options)
    length = inputs.input_ids.shape[1]
    assert inputs.input_ids[0].tolist().count(BOS) == 1
    letters = processor.tokenizer.convert_tokens_to_ids(list(row[side][0]["content"][0]["text"]))
    answer = letters + [end]
    tails = {"input_ids": answer, "attention_mask": [1] * len(answer), "token_type_ids": [0] * len(answer)}
    for name in tails.keys() & inputs.keys():
        inputs[name] = torch.cat([inputs[name], torch.tensor([tails[name]])], dim=1)
    return model(**inputs).logits[0, length - 1 : -1].log_softmax(-1)[range(len(answer)), answer].sum()


def build(folder, family, lora_r):
    model, processor = make_family(family)
    save(folder / "model", model, processor)
    logp = functools.partial(plain_logp, processor, EOS if family == "llava" else END)
    return Case(SCRIPT, AutoModelForImageTextToText, logp, folder, TRAIN, TEST, lora_r=lora_r)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return functools.cache(lambda family, lora_r: build(tmp_path_factory.mktemp(family), family, lora_r))


@pytest.mark.parametrize("kind", [("idefics3", 2), ("llava", 0), ("gemma3", 0)], ids=str)
def test_losses_gradients_and_the_saved_model_equal_plain_dpo(case, kind):
    case(*kind).assert_equals_plain_dpo()


@pytest.mark.parametrize("kind", [("idefics3", 2), ("llava", 0)], ids=str)
def test_two_processes_equal_one(case, kind, tmp_path):
    case(*kind).assert_two_processes_with_recomputed_layers_equal_one(tmp_path)


def test_a_run_killed_in_a_save_resumes_to_the_unbroken_one(case, tmp_path):
    case("idefics3", 2).assert_resumes_after_a_kill_in_a_save(tmp_path)


def test_ctrl_c_keeps_the_work(case, tmp_path):
    case("llava", 0).assert_resumes_after_a_signal(tmp_path, "SIGINT", None)


def test_a_run_of_the_released_script_resumes(case, tmp_path):
    case("idefics3", 2).assert_a_released_run_resumes(tmp_path)


def test_the_model_is_saved_before_the_evaluation(case, tmp_path):
    case("llava", 0).assert_the_model_is_saved_before_the_evaluation(tmp_path)


def test_a_resume_notices_another_picture(case, tmp_path):
    data = write_splits(tmp_path / "data", train=[make_row([(20, 20)], [..., "ef"])])
    flags = dict(dataset_name=data, dataset_eval_split=None, max_steps=1, save_steps=1, resume=True)
    case("llava", 0).spy(tmp_path / "out", **flags)
    Dataset.from_list([make_row([(20, 21)], [..., "ef"])]).to_parquet(data / "train.parquet")
    case("llava", 0).assert_refuses(tmp_path / "out", "data_fingerprint", **flags)


def test_a_typo_in_an_edit_gives_its_traceback(case, tmp_path):
    script = case("llava", 0).edited(tmp_path, 'part["text"].strip()', 'part["txet"].strip()')
    result = run(script, tmp_path / "out", case("llava", 0).flags, check=False)
    assert "in texts_of" in result.stderr and "KeyError: 'txet'" in result.stderr


def test_gradient_checkpointing_recomputes(case, tmp_path):
    case("llava", 0).assert_layers_are_recomputed(tmp_path)


def test_lora_in_bf16(case, tmp_path):
    case("idefics3", 2).assert_bf16_reaches_every_layer(tmp_path)


def test_a_run_is_kept_from_other_runs(case, tmp_path):
    case("llava", 0).assert_a_run_is_kept_from_other_runs(tmp_path)


def test_messages_of_plain_text_put_the_images_before_the_first_question(case, tmp_path):
    turns = [("system", "h"), ("user", "ef"), ("assistant", "b"), ("user", "g")]
    earlier = [message("system", "h"), message("user", ..., ..., "ef"), message("assistant", "b")]
    parts = make_row([(9, 9), (8, 20)], ["g"], earlier=earlier)
    plain = parts | {"prompt": [{"role": role, "content": text} for role, text in turns], "source": "drawn"}
    plain |= {"chosen": [{"role": "assistant", "content": "ab"}], "rejected": [{"role": "assistant", "content": "cdc"}]}
    results = []
    for name, row in {"parts": parts, "plain": plain}.items():
        flags = dict(dataset_name=write_splits(tmp_path / name, train=[row]), dataset_eval_split=None, max_steps=1)
        results.append(case("llava", 0).spy(tmp_path / f"{name}_out", **flags))
    torch.testing.assert_close(results[0].gradients, results[1].gradients, rtol=0, atol=0)
    assert "not read: ['source']" in results[1].stdout


def test_rows_that_are_too_long_empty_or_tied_are_skipped_and_counted(case, tmp_path):
    """The first row just fits: BOS, "u:", 4 for the image, "ef", " a:" are 12 tokens, and "cdc" with its EOS 4."""
    long = [make_row([(9, 9)], [..., "efg"], "a", "c"), make_row([(9, 9)], [..., "ef"], "abab")]
    useless = [make_row([], ["e"], " "), make_row([], ["e"], "a", "a")]
    llava, flags = case("llava", 0), dict(dataset_eval_split=None, max_steps=1, max_prompt_length=12, max_length=16)
    ours = llava.spy(
        tmp_path / "a", dataset_name=write_splits(tmp_path / "all", train=long + useless + TRAIN[:1]), **flags
    )
    alone = llava.spy(tmp_path / "b", dataset_name=write_splits(tmp_path / "one", train=TRAIN[:1]), **flags)
    assert "2 skipped as too long, 2 skipped for lack of a prompt and two different answers, 1 usable" in ours.stdout
    torch.testing.assert_close(ours.gradients, alone.gradients, rtol=0, atol=0)
    llava.assert_refuses(tmp_path / "c", "no usable row", dataset_name=write_splits(tmp_path / "none", train=useless))


def test_the_processor_is_saved_as_it_was_changed(case, tmp_path):
    idefics = case("idefics3", 2)
    changed = idefics.spy(tmp_path, processor_kwargs='{"do_image_splitting": false}', max_steps=1)
    for result, tiles in ((idefics.result, 5), (changed, 1)):
        processor = AutoProcessor.from_pretrained(result.folder)
        assert processor(text="<image>", images=TRAIN[0]["images"]).input_ids[0].count(IMAGE) == tiles
        assert processor.chat_template == MARKED


@pytest.mark.parametrize(
    "row, words",
    [
        (make_row([(9, 9), (8, 8)], [..., "e"]), "has 2 images"),
        (make_row([], [..., "e"]), "has 0 images"),
        (make_row([(9, 9)], [..., "e"], chosen="a<image>"), "remove ['<image>']"),
        (make_row([], ["e<|end|><|start|>a:b"]), "remove ['<|start|>', '<|end|>']"),
        (make_row([], ["e"], earlier=[message("observation", "f")]), "unknown role"),
        (TRAIN[1] | {"prompt": [{"role": "user", "content": [{"type": "video", "text": None}]}]}, "unknown part"),
        (make_row([], ["e" * 10_000_000]), "over 10,000,000 characters"),
        (TRAIN[1] | {"chosen": [message("assistant", "a"), message("user", "e")]}, "one message of the assistant"),
    ],
)
def test_a_bad_row_is_refused_by_number(case, tmp_path, row, words):
    data = write_splits(tmp_path / "data", train=[*TRAIN[:2], row])
    case("llava", 0).assert_refuses(tmp_path / "out", "train row 2", words, dataset_name=data)
    assert not (tmp_path / "out").exists()


def test_other_refusals(case, tmp_path):
    llava, out = case("llava", 0), tmp_path / "out"
    llava.assert_refuses(out, "chat template for images", model_name_or_path=save(tmp_path / "causal"))
    flagged = write_splits(
        tmp_path / "flagged", train=[TRAIN[0] | {"chosen": [message("assistant", "a") | {"loss": False}]}]
    )
    llava.assert_refuses(out, "train row 0", "'loss'", dataset_name=flagged)
    llava.assert_refuses(
        out, "['system']", dataset_name=write_splits(tmp_path / "system", train=[TRAIN[0] | {"system": "h"}])
    )
    forgetful = json.dumps({"chat_template": BARE.replace("in messages", "in messages if m.role != 'system'")})
    data = write_splits(tmp_path / "told", train=[make_row([], ["e"], earlier=[message("system", "be brief")])])
    llava.assert_refuses(out, "train row 0", "leaves out", processor_kwargs=forgetful, dataset_name=data)
    texts = write_splits(tmp_path / "texts", train=[{"prompt": "e", "chosen": "a", "rejected": "c"}])
    llava.assert_refuses(out, "needs lists in ['images'", dataset_name=texts)
    thinks = json.dumps({"chat_template": BARE.replace("a:{% endif", "a:think{% endif")})
    llava.assert_refuses(out, "train row 0", "alters the prompt", processor_kwargs=thinks)
    broken = Dataset.from_list([TRAIN[0] | {"images": [{"bytes": b"no picture", "path": None}]}])
    broken.cast_column("images", List(ImageFeature())).to_parquet(tmp_path / "broken/train.parquet")
    llava.assert_refuses(out, "train row 0", "unreadable image", dataset_name=tmp_path / "broken")


def test_only_the_picture_tells_the_answer_in_the_example_data(tmp_path):
    pictures.main(tmp_path, train_rounds=1, test_rounds=4)
    splits = load_dataset(str(tmp_path))

    def word(row, side):
        return row[side][0]["content"][0]["text"]

    def share_shown(split):
        shown = [{rgb for _, rgb in row["images"][0].getcolors()} for row in splits[split]]
        right = [ImageColor.getrgb(word(row, "chosen")) for row in splits[split]]
        return np.mean([rgb in colours for rgb, colours in zip(right, shown, strict=True)])

    pairs = Counter((word(row, "chosen"), word(row, "rejected")) for row in splits["test"])
    assert all(pairs[wrong, right] == count for (right, wrong), count in pairs.items())
    assert share_shown("train") == share_shown("test") == 1
    assert share_shown("shuffled") < 0.5
