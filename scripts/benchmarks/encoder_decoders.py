"""Whisper-tiny and flan-t5-small, from audio or prompts to tokens, against CTranslate2.

It needs CTranslate2, `espeak-ng`, and for each model the folder that Optimum writes:

    optimum-cli export onnx --model openai/whisper-tiny FOLDER/whisper-tiny

Every way gets the same plain search: no token is suppressed, and a source is done once it has as
many finished texts as beams. An error is that of the logits along the texts of PyTorch in float32.

In `int8` the session has a calibrated plan, which takes minutes to make: `--db` keeps it.
"""

from __future__ import annotations

import argparse
import difflib
import functools
import itertools
import statistics
import timeit
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ctranslate2
import numpy as np
import torch
import transformers

import tuner
from examples import encoder_decoder
from examples.encoder_decoder import Arrays, Tokens
from registry import Registry, Target, dispatch
from registry.dispatch.context import MissWarning
from scripts.benchmarks import generate_start, padding
from scripts.benchmarks.models_networks import CACHE
from scripts.benchmarks.options import add_tuning_options, registry_in_scratch
from scripts.benchmarks.plans_networks import spoken
from scripts.benchmarks.race import describe_machine, speedup
from tuner.build.plans import resolved, served
from tuner.cli.output import duration
from tuner.graph.phases import with_sources
from tuner.measure.race import take_turns, wait_for_idle_threads

CHECKPOINTS = {"whisper-tiny": "openai/whisper-tiny", "flan-t5-small": "google/flan-t5-small"}
PEER = "CTranslate2"
BATCH, BEAMS, MOST_TOKENS = 4, 5, 48
_MOST_FLOAT_ERROR = 1e-3
_CALIBRATING = 6
_ANY_ERROR = 0.9  # A budget lets a pinned plan be served. Its error is judged here.


class Job:
    """A model with a batch of real inputs. `prepared` makes the encoder's inputs of some."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.checkpoint, self.folder = name, CHECKPOINTS[name], folder / name
        self.is_speech = "whisper" in name
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.checkpoint)
        self.end = self.tokenizer.eos_token_id
        texts = [x for x in padding.sentences(64) if 60 < len(x) < 160][: BATCH + _CALIBRATING]
        if self.is_speech:
            self._extract = transformers.WhisperFeatureExtractor()
            self.start = self.tokenizer.convert_tokens_to_ids(encoder_decoder.WHISPER_START)
            items = [spoken(text, "en-us") for text in texts]
        else:
            self.start = [self.tokenizer.pad_token_id]
            items = [f"Translate to German: {text}" for text in texts]
        self.items, self.others = items[:BATCH], items[BATCH:]

    def prepared(self, items: Sequence[Any]) -> Arrays:
        if self.is_speech:
            return dict(self._extract(items, sampling_rate=16_000, return_tensors="np"))
        return dict(self.tokenizer(items, padding=True, return_tensors="np"))

    def network(self) -> Any:
        return generate_start.network_of(self.checkpoint)


class Way(NamedTuple):
    """`generate` takes the encoder's inputs and the beams. `logits` takes one source and a text,
    and has a line for each of its tokens."""

    generate: Callable[[Arrays, int], Tokens]
    logits: Callable[[Arrays, Sequence[int]], np.ndarray]


def in_session(job: Job, precision: str | None, db: Registry, seconds: float) -> Way:
    """A lower precision is a pinned plan, which is calibrated on other inputs, once for `db`."""
    models = encoder_decoder.models_in(job.folder, max_error=precision and _ANY_ERROR)
    encoder, decoder = models
    if precision and not all(_is_planned(x, db) for x in (encoder, decoder.first, decoder.later)):
        exact = encoder_decoder.Generator(encoder_decoder.models_in(job.folder), job.start, job.end)
        heard = [job.prepared([item]) for item in job.others]
        # Only Whisper's encoder has attention that is long enough to gain from integers.
        attention = {"*attn/MatMul_1": "int16"} if job.is_speech else {}
        db.commit_plan(encoder, attention | {"*": precision}, samples=heard)
        steps = [x for inputs in heard for x in _samples(exact, inputs)]
        db.commit_plan(decoder, {"*": precision}, samples=steps)
    if seconds:
        inputs = job.prepared(job.items)
        sizes = {"batch_size": [1, BEAMS, BATCH * BEAMS], "beams": [1, BEAMS]}
        sizes |= {"decoder_sequence_length": [1], "past_decoder_sequence_length": [16]}
        length = 1500 if job.is_speech else inputs["input_ids"].shape[1]
        with dispatch(db):
            planned = [served(x, Target.host())[0] for x in (encoder, decoder.later)]
        sizes = with_sources(decoder.later, sizes | {"encoder_sequence_length": [length]})
        tuner.tune(planned[0], db, seconds=seconds / 3, samples=[inputs])
        tuner.tune(planned[1], db, seconds=seconds * 2 / 3, dims=sizes)
    with dispatch(db):
        generator = encoder_decoder.Generator(models, job.start, job.end)

    def logits(inputs: Arrays, text: Sequence[int]) -> np.ndarray:
        session = generator.decoder.session()
        steps = [
            generator.first_inputs(inputs),
            *({"input_ids": np.array([[x]])} for x in text[:-1]),
        ]
        return np.stack([session(step)["logits"][0, -1] for step in steps])

    return Way(functools.partial(generator, most=MOST_TOKENS), logits)


def _is_planned(model: Any, db: Registry) -> bool:
    with dispatch(db), warnings.catch_warnings(action="ignore", category=MissWarning):
        return resolved(model, Target.host()).kind == "manual"


def _samples(generator: encoder_decoder.Generator, inputs: Arrays) -> Iterator[Arrays]:
    """The decoder's inputs at some steps of a greedy search."""
    session, step = generator.decoder.session(), generator.first_inputs(inputs)
    for n in range(12):
        if n % 2 or not n:
            yield session.sample(step)
        step = {"input_ids": session(step)["logits"][:, -1:].argmax(-1)}


def in_generate(job: Job, precision: str | None, db: Registry, seconds: float) -> Way:
    """The library's own `generate`, under `torch.compile`. It runs default schedules."""
    torch.compiler.reset()
    network = generate_start.compiled(job.network(), precision)

    def generate(inputs: Arrays, beams: int) -> Tokens:
        rows = generate_start.generated(network, inputs, beams, MOST_TOKENS).tolist()
        texts = (x[len(job.start) :] if x[: len(job.start)] == job.start else x for x in rows)
        return [[*itertools.takewhile(job.end.__ne__, x)] for x in texts]

    def logits(inputs: Arrays, text: Sequence[int]) -> np.ndarray:
        wishes = {"output_logits": True, "return_dict_in_generate": True}
        found = generate_start.generated(network, inputs, 1, len(text), **wishes).logits
        return _while_agreeing(torch.cat(found).numpy(), text)

    return Way(generate, logits)


def _while_agreeing(logits: np.ndarray, text: Sequence[int]) -> np.ndarray:
    """A search that cannot be given a text has logits for it only as far as its own is the same."""
    return logits[: 1 + np.cumprod(logits.argmax(1) == text[: len(logits)]).sum()]


def in_ctranslate2(job: Job, precision: str | None) -> Way:
    if not (folder := CACHE / f"{job.name}-ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(job.checkpoint).convert(str(folder))
    kind = ctranslate2.models.Whisper if job.is_speech else ctranslate2.Translator
    model = kind(
        str(folder), compute_type=precision or "float32", intra_threads=Target.host().threads
    )
    words = job.tokenizer.convert_ids_to_tokens

    def hear(inputs: Arrays, start: Sequence[int], count: int, **options: Any) -> Any:
        features = ctranslate2.StorageView.from_array(
            np.ascontiguousarray(inputs["input_features"])
        )
        # It generates at most half of `max_length`.
        options |= {"max_length": 2 * max(count, len(start)), "suppress_tokens": []}
        return model.generate(
            features, [start] * features.shape[0], suppress_blank=False, **options
        )

    def read(inputs: Arrays, **options: Any) -> Any:
        rows = zip(inputs["input_ids"].tolist(), inputs["attention_mask"].sum(1), strict=True)
        return model.translate_batch(
            [words(x[:n]) for x, n in rows], min_decoding_length=0, **options
        )

    def generate(inputs: Arrays, beams: int) -> Tokens:
        if job.is_speech:
            return [
                x.sequences_ids[0] for x in hear(inputs, job.start, MOST_TOKENS, beam_size=beams)
            ]
        results = read(inputs, beam_size=beams, max_decoding_length=MOST_TOKENS)
        return [job.tokenizer.convert_tokens_to_ids(x.hypotheses[0]) for x in results]

    def logits(inputs: Arrays, text: Sequence[int]) -> np.ndarray:
        options = {"beam_size": 1, "return_logits_vocab": True}
        if job.is_speech:
            (result,) = hear(inputs, job.start, len(text), **options)
        else:
            (result,) = read(inputs, max_decoding_length=len(text), **options)
        found = np.stack([np.array(x).ravel() for x in result.logits[0]])[: len(text)]
        return _while_agreeing(found, text)

    return Way(generate, logits)


# Each makes a way from a job, a precision, a registry, and the seconds that it may tune for.
WAYS: dict[str, Callable[[Job, str | None, Registry, float], Way]] = {
    "session": in_session,
    "generate": in_generate,
}


def main() -> None:
    args = _arguments()
    print(describe_machine("ctranslate2", "torch", "transformers"))
    with registry_in_scratch(args) as (db, _):
        for job in (Job(name, args.folder) for name in args.models):
            truth = _truth(job)
            for precision in args.precisions:
                print(f"\n{job.name} in {precision}", flush=True)
                own = None if precision == "float32" else precision
                ways = {name: WAYS[name](job, own, db, args.seconds) for name in args.ways}
                ways[PEER] = in_ctranslate2(job, own)
                _check(job, ways, truth, is_exact=own is None)
                for batch, beams in ((1, 1), (BATCH, 1), (1, BEAMS), (BATCH, BEAMS)):
                    _race(job, ways, batch, beams, args.rounds)
                if "generate" in ways:
                    inputs = job.prepared(job.items[:1])
                    print(
                        f"  {generate_start.first_call(job.checkpoint, inputs, own, MOST_TOKENS)}"
                    )


def _truth(job: Job) -> list[tuple[list[int], np.ndarray]]:
    """For each source, PyTorch's greedy text with its logits."""
    network, found = job.network(), []
    for item in job.items:
        inputs = {name: torch.from_numpy(x) for name, x in job.prepared([item]).items()}
        text, rows, step, cache = [], [], job.start, None
        with torch.inference_mode():
            heard = network.get_encoder()(**inputs)
            while len(text) < MOST_TOKENS and text[-1:] != [job.end]:
                ids = torch.tensor([step])
                result = network(
                    encoder_outputs=heard, decoder_input_ids=ids, past_key_values=cache
                )
                rows.append(result.logits[0, -1].numpy())
                step, cache = [int(rows[-1].argmax())], result.past_key_values
                text += step
        found.append((text, np.stack(rows)))
    return found


def _check(
    job: Job, ways: dict[str, Way], truth: Sequence[tuple[list[int], np.ndarray]], is_exact: bool
) -> None:
    """All are judged on the same tokens: those that each has logits for."""
    errors: dict[str, list[float]] = {name: [] for name in ways}
    for item, (text, right) in zip(job.items, truth, strict=True):
        found = {name: way.logits(job.prepared([item]), text) for name, way in ways.items()}
        wanted = _centred(right[: (count := min(map(len, found.values())))])
        for name, logits in found.items():
            errors[name].append(
                np.linalg.norm(_centred(logits[:count]) - wanted) / np.linalg.norm(wanted)
            )
    print(
        "  error: " + ", ".join(f"{name} {statistics.fmean(x):.2g}" for name, x in errors.items())
    )
    for name in (name for name, x in errors.items() if is_exact and not max(x) < _MOST_FLOAT_ERROR):
        raise SystemExit(f"error: {name} differs from PyTorch")


def _centred(logits: np.ndarray) -> np.ndarray:
    """A shift of all logits changes no probability."""
    return logits - logits.mean(1, keepdims=True)


def _race(job: Job, ways: dict[str, Way], batch: int, beams: int, rounds: int) -> None:
    def call(way: Way) -> Tokens:
        return way.generate(job.prepared(job.items[:batch]), beams)

    def turn(way: Way) -> float:
        wait_for_idle_threads()
        return timeit.timeit(lambda: call(way), number=1)

    texts = {name: [*itertools.chain(*call(way))] for name, way in ways.items()}
    times = take_turns({name: functools.partial(turn, way) for name, way in ways.items()}, rounds)
    search = "greedy" if beams == 1 else f"{beams} beams"
    parts = [f"{PEER} {duration(statistics.median(times[PEER]))} for {len(texts[PEER])} tokens"]
    for name in (name for name in ways if name != PEER):
        alike = difflib.SequenceMatcher(None, texts[name], texts[PEER], autojunk=False).ratio()
        gain = speedup(times[name], times[PEER])
        parts.append(f"{name} {gain:.2f}× for {len(texts[name])} ({alike:.0%} alike)")
    print(f"  batch {batch}, {search}: {'; '.join(parts)}", flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench encoder_decoders", description=__doc__)
    parser.add_argument("--folder", type=Path, default=CACHE, help="of Optimum's folders")
    for name, known in ("models", CHECKPOINTS), ("precisions", ("float32", "int8")), ("ways", WAYS):
        parser.add_argument(f"--{name}", nargs="+", choices=list(known), default=list(known))
    add_tuning_options(parser, seconds=0, rounds=3)
    return parser.parse_args()


if __name__ == "__main__":
    main()
