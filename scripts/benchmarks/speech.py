"""Whisper's encoder at each precision, on recordings: its error, and whether the words stay.

A recording is a WAV file of one channel, with 16 bits at 16 kHz.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch

import tuner
from examples.encoder_decoder import recording


def main() -> None:
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    parser = argparse.ArgumentParser("scripts/bench speech", description=__doc__)
    parser.add_argument("recordings", nargs="+")
    parser.add_argument("--model", default="openai/whisper-tiny")
    args = parser.parse_args()
    whisper = WhisperForConditionalGeneration.from_pretrained(args.model).eval()
    extract = WhisperFeatureExtractor(feature_size=whisper.config.num_mel_bins)
    spectra = [
        extract(recording(path), sampling_rate=16_000, return_tensors="pt").input_features
        for path in args.recordings
    ]
    encoder = whisper.model.encoder
    with torch.no_grad():
        exact = [encoder(x).last_hidden_state for x in spectra]
    texts = [tokens(whisper, states) for states in exact]
    for precision in ("bfloat16", "int8"):
        run = tuner.compile(tuner.from_torch(encoder, spectra[0], precision=precision))
        ours = [torch.from_numpy(run({"input_features": x})["last_hidden_state"]) for x in spectra]
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(ours, exact, strict=True))
        same = sum(tokens(whisper, x) == text for x, text in zip(ours, texts, strict=True))
        print(
            f"{precision}: error at most {error:.3f}, {same} of {len(texts)} transcripts the same"
        )


def tokens(whisper: Any, states: torch.Tensor) -> list[int]:
    from transformers.modeling_outputs import BaseModelOutput

    heard = BaseModelOutput(last_hidden_state=states)
    return whisper.generate(encoder_outputs=heard, max_new_tokens=48)[0].tolist()


if __name__ == "__main__":
    main()
