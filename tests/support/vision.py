"""Small random vision and vision-language models, each with its family's real processor."""

import functools
import types
from unittest import mock

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.models.smolvlm import processing_smolvlm

import hf_attn_scores as hfa

from .models import _DECODER, _ENCODER, build

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)
_MARKS = [
    "<s>",
    "<pad>",
    "<image>",
    "<video>",
    "<start>",
    "<end>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
]
_TOWER = {**_ENCODER, "image_size": 96, "patch_size": 8}
_SQUARE = {"size": {"height": 96, "width": 96}}
_CROPPED = {"size": {"shortest_edge": 96}, "crop_size": {"height": 96, "width": 96}}
_GRIDS = [[96, 192], [192, 96], [192, 192], [96, 288], [288, 96]]


def _tokenizer(**names):
    """One token for each byte. It adds a start token, which the template lacks, as LLaVA's does."""
    vocabulary = {each: n for n, each in enumerate([*_MARKS, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    inner = Tokenizer(models.BPE(vocabulary, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    inner.add_special_tokens(_MARKS)
    named = {"image_token": "<image>", "video_token": "<video>", **names}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", pad_token="<pad>", extra_special_tokens=named, padding_side="left"
    )


def _images(name, backend, **options):
    return getattr(tf, f"{name}ImageProcessor{backend}")(**options)


def _processor(name, images, names=(), stands="<image>", **options):
    """A video processor needs torchvision, and SmolVLM's needs num2words. Pictures use neither."""
    kind = getattr(tf, f"{name}Processor")
    if "video_processor" in kind.get_attributes():
        options["video_processor"] = types.SimpleNamespace(num_frames=1, fps=1) if name == "SmolVLM" else None
    template = stands and TEMPLATE.replace("IMAGE", stands)
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch.object(processing_smolvlm, "num2words", str),
    ):
        return kind(image_processor=images, tokenizer=_tokenizer(**dict(names)), chat_template=template, **options)


def _text(kind, **options):
    tokens = {"vocab_size": 1500, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": None}
    return {**_DECODER, "model_type": kind, **tokens, **options}


def _idefics(kind, name, backend):
    images = _images(name, backend, size={"longest_edge": 192}, max_image_size={"longest_edge": 96})
    config = {"vision_config": _TOWER, "text_config": _text("llama"), "scale_factor": 3, "pad_token_id": 1}
    return kind, config, _processor(name, images, image_seq_len=16)


def _qwen(kind, name, backend, **tower):
    images = _images("Qwen2VL", backend, patch_size=8, size={"shortest_edge": 1024, "longest_edge": 20000})
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 4, "out_hidden_size": 32, **tower}
    config = {"vision_config": vision | {"patch_size": 8}, "text_config": _text(f"{kind}_text", rope_parameters=rope)}
    config |= {"video_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5}
    return kind, config, _processor(name, images, stands="<start><image><end>")


def _llava(kind, name, backend, **options):
    config = {"vision_config": _TOWER | {"model_type": "clip_vision_model"}, "text_config": _text("llama")}
    counting = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    grids = {"image_grid_pinpoints": _GRIDS} if kind == "llava_next" else {}
    return kind, config | grids, _processor(name, _images(name, backend, **_CROPPED, **grids, **options), **counting)


def _onevision(backend, most):
    shared, grids = {"vision_aspect_ratio": f"anyres_max_{most}"}, {"image_grid_pinpoints": _GRIDS}
    config = {"vision_config": _TOWER | {"model_type": "siglip_vision_model"}, "text_config": _text("qwen2")}
    images = _images("LlavaOnevision", backend, **_SQUARE, **grids)
    processor = _processor(
        "LlavaOnevision", images, num_image_tokens=144, vision_feature_select_strategy="full", **shared
    )
    return "llava_onevision", config | shared | grids | {"video_token_id": 3}, processor


def _gemma3(backend):
    text = _text("gemma3_text", sliding_window=24, layer_types=["sliding_attention", "full_attention"])
    config = {"vision_config": _TOWER, "text_config": text, "mm_tokens_per_image": 36}
    names = {"boi_token": "<start>", "eoi_token": "<end>"}
    processor = _processor("Gemma3", _images("Gemma3", backend, **_SQUARE), names, "<start>", image_seq_length=36)
    return "gemma3", config | {"boi_token_index": 4, "eoi_token_index": 5}, processor


def _paligemma(backend):
    config = {"vision_config": _TOWER | {"model_type": "siglip_vision_model"}, "text_config": _text("gemma")}
    images = _images("Siglip", backend, **_SQUARE, image_seq_length=144)
    return "paligemma", config | {"projection_dim": 32}, _processor("PaliGemma", images, stands=None)


def _internvl(backend):
    names = {"start_image_token": "<start>", "end_image_token": "<end>", "context_image_token": "<image>"}
    processor = _processor(
        "InternVL", _images("GotOcr2", backend, **_SQUARE, max_patches=4), names, image_seq_length=36
    )
    return "internvl", {"vision_config": _TOWER, "text_config": _text("qwen2"), "image_seq_length": 36}, processor


def _dual(kind, name, backend, **options):
    return kind, {"vision_config": _TOWER, "text_config": _ENCODER}, _images(name, backend, **options)


TOWERS = {
    "vit": lambda backend: ("vit", _TOWER, _images("ViT", backend, **_SQUARE)),
    "clip": lambda backend: _dual("clip", "CLIP", backend, **_CROPPED),
    "siglip": lambda backend: _dual("siglip", "Siglip", backend, **_SQUARE),
    "siglip2": lambda backend: _dual("siglip2", "Siglip2", backend, patch_size=8),
    "dinov2": lambda backend: (
        "dinov2",
        _TOWER,
        _images("Bit", backend, **_CROPPED | {"size": {"shortest_edge": 110}}),
    ),
    "registers": lambda backend: ("dinov2_with_registers", _TOWER, _images("Bit", backend, **_CROPPED)),
}
CHATTING = {
    "idefics3": functools.partial(_idefics, "idefics3", "Idefics3"),
    "smolvlm": functools.partial(_idefics, "smolvlm", "SmolVLM"),
    "qwen2_5_vl": functools.partial(_qwen, "qwen2_5_vl", "Qwen2_5_VL", window_size=32, fullatt_block_indexes=[1]),
    "qwen3_vl": functools.partial(
        _qwen, "qwen3_vl", "Qwen3VL", deepstack_visual_indexes=[0], num_position_embeddings=64
    ),
    "llava": functools.partial(_llava, "llava", "Llava"),
    "llava_padded": functools.partial(_llava, "llava", "Llava", do_pad=True),
    "llava_next": functools.partial(_llava, "llava_next", "LlavaNext"),
    "llava_onevision": functools.partial(_onevision, most=9),
    "llava_onevision_shrunk": functools.partial(_onevision, most=1),
    "gemma3": _gemma3,
    "paligemma": _paligemma,
    "internvl": _internvl,
}
FAMILIES = TOWERS | CHATTING


def family(name, implementation="flash_scores", backend="Pil"):
    """A model and its processor. `backend` is "" for torchvision's."""
    kind, options, processor = FAMILIES[name](backend)
    config = tf.AutoConfig.for_model(kind, **options)
    if name in TOWERS:
        return build(config, implementation, tf.AutoModel), processor
    config.image_token_id = 2
    return build(config, implementation, tf.AutoModelForImageTextToText), processor


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(60, 200, (size[1], size[0], 3), np.uint8))


def inputs_for(processor, rows, question="What is it?", **options):
    """`rows` has a list of pictures for each row of the batch."""
    if not hasattr(processor, "tokenizer"):
        return processor([image for row in rows for image in row], return_tensors="pt", **options)
    if processor.chat_template is None:
        texts = ["<image>" * len(row) + question for row in rows]
    else:
        chats = [[{"type": "image"}] * len(row) + [{"type": "text", "text": question}] for row in rows]
        texts = [processor.apply_chat_template([{"role": "user", "content": each}]) for each in chats]
    inputs = processor(text=texts, images=rows, return_tensors="pt", padding=True, **options)
    inputs.pop("labels", None)
    return inputs


def tokens_alone(model, inputs):
    """What the first block reads, with the tower's attention silenced, so that a token has its own pixels only."""
    tower = getattr(model, "vision_model", model)
    model, layer = (model, 0) if "input_ids" in inputs else (tower, -1)
    text = set(model.get_decoder().modules()) if "input_ids" in inputs else set()

    def silence(module, arguments, output):
        return (output[0] * 0, *output[1:]) if isinstance(output, tuple) else output * 0

    attending = [x for x in model.modules() if type(x).__name__.endswith("Attention") and x not in text]
    hooks = [module.register_forward_hook(silence) for module in attending]
    if "siglip2" in model.config.model_type and type(model).__name__.endswith("Transformer"):
        inputs = {name.removeprefix("pixel_") if "mask" in name else name: value for name, value in inputs.items()}
    with torch.no_grad():
        hidden = model(**inputs, output_hidden_states=True).hidden_states[layer]
    for hook in hooks:
        hook.remove()
    return hidden


def check_painted_spots(model, processor, rows, found, spots=3, **options):
    """A spot changes no token whose box is beyond the resampling's reach, and changes every token that it lies in."""
    before, chance = tokens_alone(model, inputs_for(processor, rows, **options)), np.random.default_rng(0)
    places = [(row, place) for row, own in enumerate(rows) for place in range(len(own))]
    assert len(places) == len(found)
    for (row, place), entry in list(zip(places, found)) * spots:
        image = rows[row][place].copy()
        left, top, right, bottom = entry.boxes[chance.integers(len(entry.boxes))].tolist()
        x, y = int(chance.uniform(left, right)), int(chance.uniform(top, bottom))
        spot = torch.tensor([max(0, x - 3), max(0, y - 3), min(x + 4, image.width), min(y + 4, image.height)])
        image.paste((255, 0, 255), tuple(spot.tolist()))
        painted = [[image if each is rows[row][place] else each for each in own] for own in rows]
        changed = (tokens_alone(model, inputs_for(processor, painted, **options)) - before).abs().amax(2) > 1e-6
        sides = entry.boxes[:, 2:] - entry.boxes[:, :2]
        overlap = entry.boxes[:, 2:].minimum(spot[2:]) - entry.boxes[:, :2].maximum(spot[:2])
        # Lanczos takes three of the model's pixels on each side. A token has 8 or more, and a picture 96 or more.
        reach = (sides.amax(0) * 3 / 8).clamp(3, 3 * max(image.size) / 96)
        near, inside = (torch.zeros_like(changed) for _ in range(2))
        near[entry.item, entry.positions] = (overlap > -reach).all(1)
        inside[entry.item, entry.positions] = (overlap > 2).all(1)
        assert changed.any() and not (changed & ~near).any() and not (inside & ~changed).any()


def check_trace_against_eager(name, backend="Pil"):
    """Compares with the model's own `generate` on the processor's own prompt, and returns that prompt."""
    (model, processor), (eager, _) = family(name, backend=backend), family(name, "eager", backend)
    image, question, heads = noise((200, 150)), "What is it?", [(0, 1), (1, 2)]
    letters = processor.tokenizer.convert_tokens_to_ids(list("abcdefghijklmnop"))
    for each in (model, eager):  # so that each token of the reply has text
        others = torch.ones(each.lm_head.out_features, dtype=torch.bool).index_fill(0, torch.tensor(letters), False)
        each.lm_head.register_forward_hook(lambda *call, others=others: call[2].masked_fill(others, -1e9))
    inputs = inputs_for(processor, [[image]], question)
    output = eager.generate(**inputs, max_new_tokens=4, output_attentions=True, return_dict_in_generate=True)
    answer, length = processor.decode(output.sequences[0, -4:]), inputs.input_ids.shape[1]
    positions = hfa.image_tokens(eager, processor, inputs, image)[0].positions
    expected = torch.zeros(4, len(positions))
    for step, layers in enumerate(output.attentions):
        for layer, head in heads:  # a sliding cache holds only the last keys
            row = layers[layer][0, head, -1]
            expected[step] += torch.nn.functional.pad(row, (length + step - len(row), 0))[positions] / 2
    for options in ({"max_new_tokens": 4}, {"answer": answer}):
        result = hfa.trace(model, processor, image, question, heads=heads, **options)
        assert result.answer == answer and torch.allclose(result._evidence.mean.weights, expected, atol=1e-5)
    return inputs
