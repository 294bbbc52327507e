import threading

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

import hf_attn_scores as hfa

from ..support.models import build
from ..support.vision import CHATTING, FAMILIES, check_painted_spots, family, inputs_for, noise

SIZES = {"wide": (330, 140), "tall": (125, 301), "square": (200, 200)}


def found_in(model, processor, image, **options):
    (found,) = hfa.image_tokens(model, processor, inputs_for(processor, [[image]], **options), image, **options)
    return found


@pytest.mark.parametrize("name", FAMILIES)
def test_a_painted_spot_changes_only_tokens_whose_boxes_touch_it(name):
    model, processor = family(name)
    for size in SIZES.values():
        image = noise(size)
        check_painted_spots(model, processor, [[image]], [found_in(model, processor, image)])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_padded_batch_with_several_pictures_in_a_row(name):
    model, processor = family(name)
    wide, tall, square = map(noise, SIZES.values())
    rows = [[wide], [tall, square]] if name in CHATTING else [[wide], [tall], [square]]
    found = hfa.image_tokens(model, processor, inputs_for(processor, rows), rows)
    assert [each.item for each in found] == ([0, 1, 1] if name in CHATTING else [0, 1, 2])
    check_painted_spots(model, processor, rows, found, spots=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_stretched_picture_s_boxes_are_its_grid(dtype):
    model, processor = family("vit")
    found = found_in(model.to(dtype), processor, noise((1200, 600)))
    grid = [[100 * x, 50 * y, 100 * x + 100, 50 * y + 50] for y in range(12) for x in range(12)]
    assert found.positions.tolist() == list(range(1, 145))
    assert (found.boxes - torch.tensor(grid)).abs().max() < 1.5


def test_a_crop_s_boxes_leave_the_sides_out():
    boxes = found_in(*family("clip"), noise((400, 200))).boxes
    assert [*boxes[0, :2].tolist(), *boxes[-1, 2:].tolist()] == pytest.approx([100, 0, 300, 200], abs=0.6)


def test_padding_has_no_box():
    found = found_in(*family("llava_padded"), noise((480, 160)))
    assert len(found.positions) == 4 * 12 and float(found.boxes[:, 3].max()) == pytest.approx(160, abs=8)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {"size": {"longest_edge": 288}}),
        ("idefics3", {"do_image_splitting": False}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 64}),
    ],
)
def test_the_processor_s_options_are_needed_and_followed(name, options):
    (model, processor), image = family(name), noise(SIZES["wide"])
    with pytest.raises(ValueError, match="the same options"):
        hfa.image_tokens(model, processor, inputs_for(processor, [[image]], **options), image)
    check_painted_spots(model, processor, [[image]], [found_in(model, processor, image, **options)], **options)


def test_other_pictures_and_other_inputs_are_refused():
    (model, processor), first, second = family("vit"), noise((90, 60)), noise((90, 60), 1)
    inputs = inputs_for(processor, [[first], [second]])
    for images in ([second, first], first):
        with pytest.raises(ValueError, match="same pictures in the same order"):
            hfa.image_tokens(model, processor, inputs, images)
    with pytest.raises(TypeError, match="return_tensors"):
        hfa.image_tokens(model, processor, processor(first), first)
    with pytest.raises(TypeError, match="`processor` must be"):
        hfa.image_tokens(model, None, inputs, [first, second])


def test_arrays_and_paths_give_the_same_boxes(tmp_path):
    (model, processor), image = family("clip"), noise((150, 100))
    image.save(path := tmp_path / "a.png")
    inputs, expected = inputs_for(processor, [[image]]), found_in(model, processor, image).boxes
    for given in (np.array(image), torch.tensor(np.array(image)).permute(2, 0, 1), path, str(path)):
        assert torch.equal(hfa.image_tokens(model, processor, inputs, given)[0].boxes, expected)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_are_in_the_stored_pixels_of_a_photograph_that_a_template_turned(orientation):
    (model, processor), image = family("vit"), Image.new("RGB", (240, 120))
    image.paste("white", (40, 10, 60, 20))
    image.getexif()[0x0112] = orientation
    inputs = processor(tf.image_utils.load_image(image), return_tensors="pt")
    brightest = torch.nn.functional.avg_pool2d(inputs.pixel_values[:, 0], 8).argmax()
    (found,) = hfa.image_tokens(model, processor, inputs, image)
    assert found.boxes[brightest].tolist() == pytest.approx([40, 10, 60, 20], abs=0.5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("swin", {"image_size": 96, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 6}),
        ("vit_mae", {"image_size": 96, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}),
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}),
    ],
)
def test_a_model_with_no_one_sequence_of_patches_is_refused_by_name(kind, options):
    model = build(tf.AutoConfig.for_model(kind, **options), "eager", tf.AutoModel)
    with pytest.raises(ValueError, match=f"The tokens of {type(model).__name__} cannot be placed"):
        found_in(model, family("vit")[1], noise((100, 100)))


def test_it_leaves_the_model_as_it_was_even_for_another_thread_meanwhile():
    (model, processor), image = family("idefics3", "sdpa"), noise((120, 90))
    inputs, meanwhile = inputs_for(processor, [[image]]), []
    expected = model(**inputs).logits

    def run_elsewhere(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: meanwhile.append(model(**inputs).logits))
        thread.start(), thread.join()

    hook = model.model.connector.register_forward_hook(run_elsewhere)
    with torch.inference_mode():
        hfa.image_tokens(model, processor, inputs_for(processor, [[image]]), image)
    assert torch.equal(meanwhile[0], expected) and torch.equal(model(**inputs).logits, expected)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_changes_no_box(dtype):
    (model, processor), image = family("gemma3"), noise((120, 90))
    with torch.autocast("cpu", dtype):
        found = found_in(model, processor, image)
    assert torch.allclose(found.boxes, found_in(model, processor, image).boxes, atol=0.1)


def test_a_processor_that_trims_margins_is_refused():
    image = Image.new("RGB", (400, 400), "white")
    image.paste(noise((100, 100)), (250, 250))
    with pytest.raises(ValueError, match="whatever is in it"):
        found_in(family("vit")[0], tf.NougatImageProcessorPil(size={"height": 96, "width": 96}), image)


def test_the_positions_of_a_cache_that_is_in_use_stay():
    model, processor = family("qwen2_5_vl")
    model(**inputs_for(processor, [[noise((200, 150))]]))
    shift = model.model.rope_deltas.clone()
    found_in(model, processor, noise((64, 64)))
    assert torch.equal(model.model.rope_deltas, shift)


def test_blocks_before_the_first_that_attends_do_not_widen_a_box():
    (model, processor), image = family("llava"), noise((120, 90))
    config = model.config.to_dict()
    config["text_config"] |= {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}
    hybrid = build(tf.LlavaConfig(**config), auto=tf.AutoModelForImageTextToText)
    ours, plain = (found_in(each, processor, image) for each in (hybrid, model))
    assert torch.equal(ours.positions, plain.positions) and torch.allclose(ours.boxes, plain.boxes, atol=0.1)
    assert hfa.trace(hybrid, processor, image, "What?", answer="A cat.", heads=[(1, 0)]).sources[0].box
    with pytest.raises(ValueError, match="Leave out `verify`"):
        hfa.trace(hybrid, processor, image, "What?", verify=True)
