import io
import pickle

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

import hf_attn_scores as hfa

from ..support.models import build, generate
from ..support.vision import family, inputs_for, noise
from .browser import saved_figure, settled
from .pages import told

WAY_OUT = "Pass image=hf_attn_scores.image_tokens"


def looked(model, processor, rows):
    inputs = inputs_for(processor, rows)
    return model(**inputs, output_attentions=True).attentions, hfa.image_tokens(model, processor, inputs, rows), inputs


def boxes_in(item, number=0):
    picture = item["pictures"][number]
    return torch.tensor(picture["boxes"]) * torch.tensor(picture["size"] * 2)


@pytest.mark.parametrize(
    ("kind", "processor", "first_box"),
    [
        ("vit", tf.ViTImageProcessorPil, [0, 0, 512 / 14, 384 / 14]),
        ("clip_vision_model", tf.CLIPImageProcessorPil, [64, 0, 64 + 384 / 14, 384 / 14]),
    ],
)
def test_a_512_by_384_picture_is_overlaid_on_the_right_pixels_or_refused(kind, processor, first_box):
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 16}
    model, image = build(tf.AutoConfig.for_model(kind, **sizes), auto=tf.AutoModel), noise((512, 384))
    attentions, found, inputs = looked(model, processor(), [[image]])
    with pytest.raises(ValueError, match=WAY_OUT):
        hfa.show(attentions, image=image)
    assert boxes_in(told(attentions, image=found)[0])[0].tolist() == pytest.approx(first_box, abs=1)
    assert boxes_in(told(attentions, image=inputs.pixel_values)[0])[15].round().tolist() == [16, 16, 32, 32]


@pytest.mark.parametrize("size", [(512, 384), (512, 512), (288, 288)])
def test_a_language_model_s_83_tokens_are_no_grid(size):
    q = torch.randn(1, 1, 83, 4)
    with pytest.raises(ValueError, match=WAY_OUT):
        hfa.show(hfa.attention(q, q, q, causal=True)[1], image=noise(size))


def test_each_row_of_a_padded_batch_has_its_own_pictures_under_a_reply():
    model, processor = family("idefics3")
    _, found, inputs = looked(model, processor, [[noise((200, 80))], [noise((80, 200)), noise((100, 100))]])
    attentions = hfa.stitch(generate(model, inputs))
    first, second = told(attentions, image=found)
    padding = int((inputs.attention_mask[0] == 0).sum())
    assert padding and first["pictures"][0]["keys"] == (found[0].positions - padding).tolist()
    assert torch.allclose(boxes_in(second, 1), found[2].boxes, atol=0.01)
    (cut,) = told(attentions[1][1, 2, -1:, 20:], image=found)
    assert cut["pictures"][0]["keys"] == [each - 20 for each in found[1].positions.tolist() if each >= 20]


def test_maps_of_another_tower_or_input_are_refused():
    model, processor = family("llava")
    attentions, found, inputs = looked(model, processor, [[noise((100, 100))]])
    with hfa.record(model) as maps:
        model(**inputs)
    tower = next(each[0] for path, each in maps.items() if "vision" in path)
    for others in (tower, model(inputs.input_ids[:, -9:], output_attentions=True).attentions):
        with pytest.raises(ValueError, match="of another input or tower"):
            hfa.show(others, image=found)
    explorer = hfa.show(attentions, image=found)
    assert pickle.loads(pickle.dumps(explorer, 0)).to_html() == explorer.to_html()


def test_a_picture_is_not_laid_under_another_prompt_s_sequence():
    model, processor = family("llava")
    _, found, inputs = looked(model, processor, [[noise((100, 100))], [noise((100, 100), 1)]])
    sampled = hfa.stitch(generate(model, inputs, do_sample=True, num_return_sequences=2))
    with pytest.raises(ValueError, match="batch of 2, and the maps of a batch of 4"):
        hfa.show(sampled[0][1], image=found)
    ids = torch.cat([inputs.input_ids[:, :9], inputs.input_ids], 1)
    tokens = [processor.tokenizer.convert_ids_to_tokens(each) for each in ids]
    with pytest.raises(ValueError, match="of another input"):
        hfa.show(model(ids, output_attentions=True).attentions, tokens, image=found)


def test_a_picture_whose_keys_are_sliced_away_is_not_in_the_page():
    attentions, found, _ = looked(*family("llava"), [[noise((100, 100))]])
    assert "data:image/jpeg" not in hfa.show(attentions[0][..., -5:], image=found).to_html()


@pytest.mark.slow
def test_the_screen_is_brightest_at_the_token_that_is_looked_at(visit):
    model, processor = family("llava_next")
    attentions, found, _ = looked(model, processor, [[Image.new("RGB", (400, 220), "white")]])
    weights = torch.zeros(attentions[0].shape[2:])
    weights[:, found[0].positions[200]] = 1
    page = visit(hfa.show(weights, image=found).to_html())
    shot = Image.open(io.BytesIO(settled(page).locator(".frame").screenshot()))
    rows, columns = np.nonzero(np.array(shot)[4:-4, 4:-4, 0] > 235)
    middle = [(columns.mean() + 4) * 400 / shot.width, (rows.mean() + 4) * 220 / shot.height]
    assert middle == pytest.approx(found[0].boxes[200].view(2, 2).mean(0).tolist(), abs=2)
    page.click(".frame", position={"x": float(columns.mean() + 4), "y": float(rows.mean() + 4)})
    assert page.evaluate("state.cursor") == found[0].positions[200]
    page.keyboard.press("ArrowDown")
    below = found[0].boxes[found[0].positions == page.evaluate("state.cursor")][0]
    assert below[:2].tolist() == pytest.approx(found[0].boxes[200, [0, 3]].tolist(), abs=1)
    assert len(saved_figure(page, "picture").findall("{*}image")) == 2
