"""What the users of a network would notice of an error. An engine gives its first output."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from scripts.benchmarks.catalogue import inputs, modules
from scripts.benchmarks.harness import Engine, Feeds


def same_neighbours(checkpoint: str, ours: Engine, exact: Engine, _: Sequence[Feeds]) -> str:
    texts = sorted({*inputs.sentences(800)} - {*inputs.sentences(inputs.SENTENCES)}, key=len)

    def neighbours(engine: Engine) -> np.ndarray:
        x = np.concatenate(list(map(engine, inputs.sentence_batches(checkpoint, texts, 16))))
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        return np.argsort(-x @ x.T)[:, 1]

    share = np.mean(neighbours(ours) == neighbours(exact))
    return f"{share:.1%} of {len(texts)} nearest neighbours the same"


def same_transcripts(checkpoint: str, ours: Engine, exact: Engine, unseen: Sequence[Feeds]) -> str:
    from transformers.modeling_outputs import BaseModelOutput

    whisper = modules.from_transformers("WhisperForConditionalGeneration", checkpoint)().eval()

    def tokens(states: np.ndarray) -> list[int]:
        heard = BaseModelOutput(last_hidden_state=torch.from_numpy(states))
        return whisper.generate(encoder_outputs=heard, max_new_tokens=48)[0].tolist()

    same = sum(tokens(ours(x)) == tokens(exact(x)) for x in unseen)
    return f"{same} of {len(unseen)} transcripts the same"
