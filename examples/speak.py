"""Say a text into a WAV file, with one of Piper's voices. It is downloaded on first use.

pip install piper-tts
python examples/speak.py "Hello from a planned pool." [-o speech.wav]
"""

import argparse
import json
import sys
import wave
from pathlib import Path

from piper import PiperConfig, PiperVoice

import devmem
from devmem.demo.networks import download
from devmem.onnx import InferenceSession

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description="Say an English text into a WAV file.")
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    options = parser.parse_args()
    config = PiperConfig.from_dict(json.loads(download(VOICES, f"{VOICE}.json").read_bytes()))

    session = InferenceSession(download(VOICES, VOICE))
    sentences = PiperVoice(session, config).synthesize(options.text)
    samples = b"".join(sentence.audio_int16_bytes for sentence in sentences)

    with options.output.open("wb") as file, wave.open(file, "wb") as sound:
        sound.setparams((1, 2, config.sample_rate, 0, "NONE", ""))
        sound.writeframes(samples)
    print(
        f"{options.output}: {len(samples) / 2 / config.sample_rate:.1f} s, on {session.device.id}"
    )


if __name__ == "__main__":
    try:
        main()
    except (devmem.Error, OSError) as error:
        sys.exit(f"speak: {error}")
