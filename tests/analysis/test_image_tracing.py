import base64
import io
import pickle

import accelerate
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import attribution, conversations, prompts
from hf_attn_scores.analysis.tracing.context import Context
from hf_attn_scores.analysis.tracing.processors import Processing
from hf_attn_scores.analysis.tracing.regions import Grid

from ..support.models import small
from ..support.texts import SMOLVLM
from ..support.vision import CHATTING, check_trace_against_eager, family, noise

IMAGE, QUESTION = noise((200, 150)), "What is it?"


def said(*parts, role="user"):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": role, "content": content}


def weights_of(result):
    return result._evidence.mean.weights


def trace(*arguments, name="idefics3", **options):
    return hfa.trace(*family(name), *arguments, **{"answer": "A cat.", "heads": [(1, 0)], **options})


@pytest.mark.parametrize("name", CHATTING)
def test_the_answer_and_its_rows_are_eager_s(name):
    check_trace_against_eager(name)


@pytest.mark.parametrize("name", CHATTING)
def test_several_questions_run_the_tower_once_and_change_nothing(name):
    (model, processor), questions, calls = family(name), [QUESTION, "What colour is it?", "Why?"], []
    options = {"max_new_tokens": 4, "heads": [(0, 1), (1, 2)], "verify": True}
    alone = [hfa.trace(model, processor, IMAGE, each, **options) for each in questions]
    in_text = set(model.get_decoder().modules())
    tower = next(x for x in model.modules() if type(x).__name__.endswith("Attention") and x not in in_text)
    tower.register_forward_hook(lambda *_: calls.append(1))
    for one, other in zip(alone, hfa.trace(model, processor, IMAGE, questions, **options), strict=True):
        assert one.answer == other.answer and torch.allclose(weights_of(one), weights_of(other), atol=1e-5)
        assert [x.effect for x in one.statements] == pytest.approx([x.effect for x in other.statements], abs=1e-4)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "paligemma"])
def test_an_effect_is_that_of_hiding_every_token_that_shows_the_region(name):
    (model, processor), answer = family(name), "cat"
    source = hfa.trace(model, processor, IMAGE, QUESTION, answer=answer, heads=[(1, 0)], verify=True).sources[0]
    inputs = check_trace_against_eager(name)
    (found,) = hfa.image_tokens(model, processor, inputs, IMAGE)
    box = torch.tensor(source.box)
    hidden = found.positions[(found.boxes[:, 2:].minimum(box[2:]) - found.boxes[:, :2].maximum(box[:2]) > 2).all(1)]
    if name == "idefics3":
        assert hidden.min() < found.positions[-16] <= hidden.max()  # a tile, and the thumbnail
    wanted = processor.tokenizer(answer, add_special_tokens=False).input_ids

    def log_probability():
        force = {"prefix_allowed_tokens_fn": lambda _, ids: [wanted[len(ids) - inputs.input_ids.shape[1]]]}
        logits = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **force)
        return float(torch.cat(logits.logits).log_softmax(1)[range(3), wanted].sum())

    before = log_probability()
    with hfa.edit(model, keys=hidden):
        assert source.effect == pytest.approx(before - log_probability(), abs=1e-4)


def test_text_alone_goes_through_a_processor_even_after_a_picture():
    model, processor = family("qwen2_5_vl")
    arguments, options = ("We open at nine. Dogs must stay out.", "When?"), {"answer": "At nine.", "verify": True}
    fresh = hfa.trace(model, processor, *arguments, **options)
    hfa.trace(model, processor, IMAGE, QUESTION, max_new_tokens=2)
    assert hfa.trace(model, processor, *arguments, **options).to_dict() == fresh.to_dict()
    assert "".join(fresh._evidence.mean.keys.tokens) == arguments[0] and fresh.sources[0].text


def test_a_message_gives_what_a_document_does(tmp_path):
    expected, content = trace(IMAGE, QUESTION), io.BytesIO()
    IMAGE.save(content, "PNG"), IMAGE.save(path := tmp_path / "a.png")
    url = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    for part in (
        {"type": "image", "image": IMAGE},
        {"type": "image", "path": path},
        {"type": "image", "url": str(path)},
        {"type": "image_url", "image_url": {"url": url}},
    ):
        result = trace(messages=[{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}])
        assert result.sources == expected.sources and result.sources[0].box == expected.sources[0].box
    assert tuple(result.sources[0])[:3] == ("", 0, 0) and result.sources[0].document == 0


def test_text_around_pictures_keeps_its_offsets_and_may_quote_a_placeholder():
    before, after = "See <image> here. ", " It was red. Was it?"
    result = trace(messages=[said(before, IMAGE, noise((90, 90)), after)])
    assert [each.name for each in result._evidence.pictures] == ["[0], picture 1", "[0], picture 2"]
    chat = conversations.chat_of([said(before, IMAGE, after)], None)
    model, processor = family("idefics3")
    context = Context(prompts.build_prompt(processor.tokenizer, chat, processing=Processing(model, processor, [IMAGE])))
    sources = [context.source(each, 0) for each in range(len(context.sentences))]
    assert [(before + after)[x.start : x.end] for x in sources] == ["See <image> here.", "It was red.", "Was it?"]
    assert [context.prompt.ids[each] for each in context.patches] == [2] * context.prompt.ids.count(2)


def test_a_box_is_in_the_pixels_of_the_very_image_that_was_given():
    turned = IMAGE.transpose(Image.Transpose.ROTATE_90)
    turned.getexif()[0x0112] = 6
    ours, upright = (trace(each, QUESTION).sources[0].box for each in (turned, IMAGE))
    assert ours == pytest.approx((upright[1], 200 - upright[2], upright[3], 200 - upright[0]), abs=0.11)


def test_a_scan_s_sources_have_pages_and_points(tmp_path):
    IMAGE.save(tmp_path / "a.pdf", save_all=True, append_images=[noise((200, 150), 1)], resolution=144)
    result = trace({"scan": hfa.read_images(tmp_path / "a.pdf")}, QUESTION)
    cited = [source for each in result.tokens for source in each.sources]
    assert {(each.document, each.page) for each in cited} == {("scan", 1), ("scan", 2)}
    assert all(each.box[2] <= 100 and each.box[3] <= 75 for each in cited)
    again = pickle.loads(pickle.dumps(result, 0))
    assert again.to_dict() == result.to_dict() and again.to_html() == result.to_html()


def test_a_sink_is_in_no_region_and_is_never_hidden():
    fine = [[x, y, x + 1, y + 1] for y in range(8) for x in range(8)]
    grid, weights = Grid(np.array([*fine, [0, 0, 4, 4], [4, 4, 8, 8]], float)), np.full(66, 0.001)
    weights[[9, 63, 65]] = 0.1, 0.5, 0.3
    grid.leave_out_sinks(np.where(weights > 0.2, weights, 0.001))
    assert grid.regions(weights, 1) == [(0, 0, 3, 3)]
    assert np.flatnonzero(~grid.showing(grid.whole)).tolist() == [63, 65]


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 99))
def test_regions_lie_apart_and_are_small(rows, columns, seed):
    grid = Grid(np.array([[x, y, x + 1, y + 1] for y in range(rows) for x in range(columns)], float))
    regions = grid.regions(np.random.default_rng(seed).random(rows * columns) ** (1 + seed % 9), 5)
    assert regions and all(0 < each.size <= max(1, 0.15 * rows * columns) for each in regions)
    assert all(one.meets(other) == (one is other) for one in regions for other in regions)


def test_refusals(monkeypatch):
    model, processor = family("idefics3")
    IMAGE.save(content := io.BytesIO(), "PNG")
    with pytest.raises(ValueError, match=r"cannot be given pictures.*vision-language model"):
        hfa.trace(small(), processor.tokenizer, IMAGE, QUESTION)
    with pytest.raises(TypeError, match="need the model's processor"):
        hfa.trace(model, processor.tokenizer, IMAGE, QUESTION)
    for context, cause in [
        (Image.open(io.BytesIO(content.getvalue()[:999])), "is damaged"),
        (Image.new("1", (9000, 8000)), "limit of 64,000,000 pixels"),
        (np.array(IMAGE), "fromarray"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hfa.trace(model, processor, context, QUESTION)
    with pytest.raises(ValueError, match="fetches nothing"):
        trace(messages=[{"role": "user", "content": [{"type": "image", "url": "https://pictures.invalid/a.png"}]}])
    model.config.text_config.max_position_embeddings = 300
    monkeypatch.delattr(attribution, "_job_for")  # it ends before all are processed
    with pytest.raises(ValueError, match=r"come to over .* fewer pages"):
        hfa.trace(model, processor, [IMAGE] * 40, QUESTION)


@pytest.mark.parametrize(
    "change", [lambda x: x / 255, lambda x: x.astype(int), lambda x: torch.tensor(x).permute(2, 0, 1)]
)
def test_an_array_in_a_message_keeps_its_colours(change):
    for image in (IMAGE, noise((200, 3)), Image.new("RGB", (9, 9), "white")):
        (part,) = conversations.chat_of([said(change(np.array(image)), QUESTION)], None).images
        assert np.array_equal(part.image, image)


def test_some_pages_of_a_file_keep_their_numbers_and_the_rest_of_an_open_tiff_is_noted(tmp_path):
    IMAGE.save(path := tmp_path / "a.tif", save_all=True, append_images=[IMAGE] * 2)
    assert trace(hfa.read_images(path)[2:], QUESTION).sources[0].page == 3
    assert "TIFF" in trace(Image.open(path), QUESTION).unread[0]


def test_offloaded_weights_change_nothing():
    (model, processor), expected = family("llava"), trace(IMAGE, QUESTION, name="llava")
    result = hfa.trace(
        accelerate.cpu_offload(model, "cpu"), processor, IMAGE, QUESTION, answer="A cat.", heads=[(1, 0)]
    )
    assert torch.allclose(weights_of(result), weights_of(expected)) and result.sources[0].box == expected.sources[0].box


def test_a_trained_model_s_statements_go_to_the_text_or_the_picture_and_through_its_thinking():
    model = AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, attn_implementation="flash_scores", dtype=torch.float32
    )
    processor, image = (
        AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 512}),
        Image.new("RGB", (800, 800), "white"),
    )
    ImageDraw.Draw(image).text((60, 620), "Product: Blanket", "black", font_size=60)
    answer = "<think>The product is a Blanket.</think>The warehouse is in Porto. It is a Blanket."
    context = [image, "The warehouse is in Porto. It closes at five."]
    result = hfa.trace(model, processor, context, "Where is the warehouse, and what is the product?", answer=answer)
    town, product = (each.sources[0] for each in result.statements)
    assert town.text == "The warehouse is in Porto." and product.through[0].in_thinking
    assert product.box[0] < 420 < product.box[2] and product.box[1] < 650 < product.box[3]
    alone = hfa.trace(model, processor, image, "What is the product?", answer="A Blanket.")
    assert alone._evidence.mean.keys.tokens[-1] == " [SINK]"
