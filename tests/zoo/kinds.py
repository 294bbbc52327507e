"""Which model types are swept, and the auto class that builds each."""

import re

import transformers
from transformers.models.auto import modeling_auto

TEXT_KINDS = ("causal", "masked", "seq2seq")
# For each kind, its auto classes with their mappings. A type takes the first that has it.
_AUTO_CLASSES = {
    "causal": {"CausalLM": "CAUSAL_LM"},
    "masked": {"MaskedLM": "MASKED_LM"},
    "seq2seq": {"Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM"},
    "image-text": {"ImageTextToText": "IMAGE_TEXT_TO_TEXT"},
    "CLIP-like": {
        "ZeroShotImageClassification": "ZERO_SHOT_IMAGE_CLASSIFICATION",
        "ZeroShotObjectDetection": "ZERO_SHOT_OBJECT_DETECTION",
    },
    "vision": {
        "ImageClassification": "IMAGE_CLASSIFICATION",
        "ObjectDetection": "OBJECT_DETECTION",
        "VideoClassification": "VIDEO_CLASSIFICATION",
    },
    "audio": {
        "SpeechSeq2Seq": "SPEECH_SEQ_2_SEQ",
        "CTC": "CTC",
        "AudioClassification": "AUDIO_CLASSIFICATION",
    },
}
KINDS = tuple(_AUTO_CLASSES)
# Transformers files these language models that listen among the seq2seq ones.
_AUDIO_LMS = """audioflamingo3 glmasr granite_speech granite_speech_plus moss_transcribe_diarize musicflamingo
    nemo_speechlm omniasr qwen2_audio qwen3_asr vibevoice_asr voxtral voxtral_realtime"""


# These have convolutions or pooling in place of attention.
_WITHOUT_ATTENTION = re.compile(
    r"bit|convnext.*|efficientnet|focalnet|hgnet_v2|mobilenet_.*|poolformer|pp_lcnet|pp_ocr.*|regnet|resnet|textnet"
)


def _auto_names():
    names = {}
    for kind, classes in _AUTO_CLASSES.items():
        for auto, mapping in classes.items():
            for model_type in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES"):
                names.setdefault((kind, model_type), auto)
    for model_type in _AUDIO_LMS.split():
        if auto := names.pop(("seq2seq", model_type), None):
            names["audio", model_type] = auto
    return names


_AUTO_NAMES = _auto_names()
CASES = [case for case in _AUTO_NAMES if not _WITHOUT_ATTENTION.fullmatch(case[1])]


def auto_class(kind, model_type):
    return getattr(transformers, f"AutoModelFor{_AUTO_NAMES[kind, model_type]}")
