"""An app that reads a page aloud and transcribes its own speech, with three stock libraries.

It knows nothing of hatch-weights. Usage: reading_app.py VOICE WHISPER_FOLDER DIGESTS PAGES
It appends a hash of all its outputs to the file DIGESTS, so that runs can be compared.
"""

from __future__ import annotations

import hashlib
import sys
import textwrap
import time

import numpy as np
import onnx_asr
from PIL import Image, ImageDraw, ImageFont
from piper import PiperVoice, SynthesisConfig
from rapidocr import RapidOCR

_PAGES = [
    "The train to Leeds leaves from platform four.",
    "Take one tablet twice a day with water. Keep the box in a cool and dry place.",
    "The library closes early on Friday, so please return your books before noon or use the box "
    "beside the main door.",
    "Thank you for your order.",
]


def _photograph(text: str) -> Image.Image:
    page = Image.new("RGB", (960, 720), "white")
    font = ImageFont.load_default(40)
    ImageDraw.Draw(page).text((40, 60), textwrap.fill(text, 40), "black", font, spacing=24)
    return page


def main(voice_path: str, whisper_folder: str, digests: str, pages: str) -> None:
    started, outputs = time.monotonic(), hashlib.sha256()
    ocr = RapidOCR()
    voice = PiperVoice.load(voice_path)
    recognizer = onnx_asr.load_model("whisper", whisper_folder)
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    for text in _PAGES[: int(pages)]:
        read = ocr(_photograph(text))
        sentences = voice.synthesize(" ".join(read.txts), without_noise)
        sound = np.concatenate([sentence.audio_float_array for sentence in sentences])
        heard = recognizer.recognize(sound, sample_rate=voice.config.sample_rate)
        assert text.split()[1] in heard, heard
        outputs.update(repr((read.txts, read.scores, heard)).encode() + sound.tobytes())
    with open(digests, "a") as file:
        print(outputs.hexdigest(), file=file)
    # Idle for the last fifth of the run, so that `measure` reports idle memory as settled.
    time.sleep((time.monotonic() - started) / 4)


if __name__ == "__main__":
    main(*sys.argv[1:])
