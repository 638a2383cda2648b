"""Answer prompts with T5, or transcribe speech with Whisper, from the files that Optimum writes.

    optimum-cli export onnx --model google/flan-t5-small t5/
    python examples/encoder_decoder.py t5/ "Translate to German: Good morning." --beams 4

    optimum-cli export onnx --model openai/whisper-tiny whisper/
    python examples/encoder_decoder.py whisper/ speech.wav

It needs the extra `bench`. A recording has one channel of 16 bits at 16 kHz, and is in English.
"""

from __future__ import annotations

import argparse
import functools
import json
import wave
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from registry import Workload, te

WHISPER_START = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
_BLOCK = 128  # Tokens, of which only the likeliest is looked at first

Arrays = Mapping[str, np.ndarray]
Tokens = list[list[int]]


def greedy(session: Any, first: Arrays, end: int, most: int) -> Tokens:
    """The likeliest token, again and again. A row that has reached `end` leaves the batch."""
    session.reset()
    inputs, rows = first, np.arange(len(first["input_ids"]))
    found: Tokens = [[] for _ in rows]
    for _ in range(most):
        tokens = session(inputs)["logits"][:, -1].argmax(-1)
        if not (going := tokens != end).all():
            if not going.any():
                break
            session.reorder(np.flatnonzero(going))
            rows, tokens = rows[going], tokens[going]
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            found[row].append(token)
        inputs = {"input_ids": tokens[:, None]}
    return found


def beam_search(session: Any, first: Arrays, end: int, most: int, beams: int) -> Tokens:
    """A source is done once it has as many finished texts as beams. Its best has the greatest
    log-probability for each token."""
    session.reset()
    inputs, sources = first, list(range(len(first["input_ids"])))
    texts: Tokens = [[] for _ in sources]
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in sources]
    scores = np.zeros((len(sources), 1), np.float32)
    for length in range(1, most + 1):
        # Each beam may end, so twice as many candidates are sure to hold enough that go on.
        candidates = _likeliest(session(inputs)["logits"][:, -1], scores, 2 * beams)
        going, chosen = [], []
        for source, each in zip(sources, candidates, strict=True):
            for score, row, token in each[:beams]:
                if token == end or length == most:
                    finished[source].append((score / length, texts[row] + [token] * (token != end)))
            if len(finished[source]) < beams:
                going.append(source)
                chosen += [x for x in each if x[2] != end][:beams]
        if not going:
            break
        totals, rows, tokens = zip(*chosen, strict=True)
        session.reorder(rows)
        sources, texts = going, [texts[row] + [token] for _, row, token in chosen]
        scores = np.array(totals, np.float32).reshape(-1, beams)
        inputs = {"input_ids": np.array(tokens)[:, None]}
    return [max(each)[1] for each in finished]


def _likeliest(
    logits: np.ndarray, scores: np.ndarray, count: int
) -> list[list[tuple[float, int, int]]]:
    """For each source, its best continuations in order: a total score, a row and a token.

    `scores` has a line for each source, and `logits` one for each of its beams.
    """
    size, sources = logits.shape[1], np.arange(len(scores))[:, None]
    tops, norms = _summary(size)(logits)
    offsets = scores.ravel() - norms
    # The best tokens all lie in the blocks that have the best tops.
    best = np.argpartition(-(tops + offsets[:, None]).reshape(len(scores), -1), count)[:, :count]
    rows, blocks = np.divmod(best + sources * scores.shape[1] * tops.shape[1], tops.shape[1])
    rows = np.repeat(rows, _BLOCK, 1)
    tokens = (blocks[..., None] * _BLOCK + np.arange(_BLOCK)).reshape(rows.shape)
    totals = np.where(tokens < size, logits[rows, tokens % size] + offsets[rows], -np.inf)
    best = np.argpartition(-totals, count)[:, :count]
    parts = (x[sources, best].tolist() for x in (totals, rows, tokens))
    return [sorted(zip(*each, strict=True), reverse=True) for each in zip(*parts, strict=True)]


@functools.cache
def _summary(size: int) -> Any:
    """A kernel from rows of logits to the largest of each block, and each row's log-sum-exp."""
    rows, blocks = te.dim("rows"), -(-size // _BLOCK)
    x = te.placeholder((rows, size), "float32")
    inner, block, token = map(te.reduce_axis, (_BLOCK, blocks, size))

    def logit(row: Any, at: Any) -> Any:
        return te.where(at < size, x[row, at], -np.inf)

    tops = te.compute((rows, blocks), lambda r, b: te.max(logit(r, b * _BLOCK + inner), inner))
    top = te.compute((rows,), lambda r: te.max(tops[r, block], block))
    total = te.compute((rows,), lambda r: te.sum(te.exp(x[r, token] - top[r]), token))
    norms = te.compute((rows,), lambda r: top[r] + te.log(total[r]))
    return tuner.compile(Workload([x], [tops, norms]))


class Generator:
    """From the encoder's inputs to tokens, which follow those of `start` and stop before `end`."""

    def __init__(self, models: Sequence[Any], start: Sequence[int], end: int) -> None:
        self._start, self._end = start, end
        self.encoder, self.decoder = map(tuner.compile, models)
        self._session = self.decoder.session()

    def first_inputs(self, inputs: Arrays) -> Arrays:
        states = self.encoder(inputs)["last_hidden_state"]
        first = {
            "input_ids": np.tile(self._start, (len(states), 1)),
            "encoder_hidden_states": states,
        }
        mask = inputs.get("attention_mask")
        return first if mask is None else first | {"encoder_attention_mask": mask}

    def __call__(self, inputs: Arrays, beams: int = 1, most: int = 64) -> Tokens:
        given = self._session, self.first_inputs(inputs), self._end, most
        return greedy(*given) if beams == 1 else beam_search(*given, beams)


def models_in(folder: Path, **options: Any) -> list[Any]:
    """The encoder and the decoder. The options are those of `load_onnx`."""
    return [
        tuner.load_onnx(folder / "encoder_model.onnx", skip_padding=True, **options),
        tuner.load_onnx(folder / "decoder_model_merged.onnx", **options),
    ]


def recording(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if file.getparams()[:3] != (1, 2, 16_000):
            raise SystemExit(f"error: {path} must have one channel of 16 bits at 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(1 << 15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="that Optimum has written")
    parser.add_argument("inputs", nargs="+", help="prompts, or the paths of recordings")
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--precision", choices=("bfloat16", "int16", "int8"))
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    args = parser.parse_args()

    from transformers import AutoFeatureExtractor, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    config = json.loads((args.folder / "config.json").read_text())
    if config["model_type"] == "whisper":
        extract = AutoFeatureExtractor.from_pretrained(args.folder)
        sounds = list(map(recording, args.inputs))
        inputs = extract(sounds, sampling_rate=16_000, return_tensors="np")
        start = tokenizer.convert_tokens_to_ids(WHISPER_START)
    else:
        inputs = tokenizer(args.inputs, padding=True, return_tensors="np")
        start = [config["decoder_start_token_id"]]
    models = models_in(args.folder, precision=args.precision)
    generate = Generator(models, start, tokenizer.eos_token_id)
    for tokens in generate(dict(inputs), args.beams, args.tokens):
        print(tokenizer.decode(tokens, skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
