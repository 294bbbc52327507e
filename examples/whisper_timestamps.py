"""The time of each token of a transcript, from Whisper's cross-attention. speech.wav was made with eSpeak NG."""

import argparse
import wave
from pathlib import Path

import numpy as np
from transformers import AutoProcessor, WhisperForConditionalGeneration

import hf_attn_scores  # noqa: F401  (registers "flash_scores")

NAME = "openai/whisper-tiny"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "audio", nargs="?", default=str(Path(__file__).with_name("speech.wav")), help="up to 30 s of English"
)
with wave.open(parser.parse_args().audio) as file:
    if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
        parser.error("the audio must be mono, 16-bit and 16 kHz: ffmpeg -i IN -ac 1 -ar 16000 OUT.wav")
    audio = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768

processor = AutoProcessor.from_pretrained(NAME)
model = WhisperForConditionalGeneration.from_pretrained(NAME, attn_implementation="flash_scores")
inputs = processor(audio, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
output = model.generate(**inputs, language="en", return_token_timestamps=True)

for token, seconds in zip(output["sequences"][0], output["token_timestamps"][0]):
    if text := processor.decode([token], skip_special_tokens=True):
        print(f"{seconds:5.2f} s {text!r}")
