"""Whisper-tiny and flan-t5-small, from audio or prompts to tokens, against CTranslate2.

It needs CTranslate2, `espeak-ng`, and for each model the folder that Optimum writes:

    optimum-cli export onnx --model openai/whisper-tiny FOLDER/whisper-tiny

Every way gets the same plain search: no token is suppressed, and a source is done once it has as
many finished texts as beams. An error is that of the logits along the texts of PyTorch in float32.

In `int8` the session has a calibrated plan, which takes minutes to make: `--db` keeps it.
"""

from __future__ import annotations

import functools
import itertools
import statistics
import timeit
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from examples import encoder_decoder
from examples.encoder_decoder import Arrays, Tokens
from registry import Registry, Target, dispatch
from registry.dispatch.context import MissWarning
from scripts.benchmarks import harness
from scripts.benchmarks.cache import CACHE
from scripts.benchmarks.catalogue.inputs import sentences, spoken
from scripts.benchmarks.catalogue.modules import from_transformers
from scripts.benchmarks.harness import Count, Db, Names
from scripts.benchmarks.peers import ctranslate2
from tuner.build.plans import resolved

CHECKPOINTS = {"whisper-tiny": "openai/whisper-tiny", "flan-t5-small": "google/flan-t5-small"}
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
        texts = [x for x in sentences(64) if 60 < len(x) < 160][: BATCH + _CALIBRATING]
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
        kind = "AutoModelForSpeechSeq2Seq" if self.is_speech else "AutoModelForSeq2SeqLM"
        return from_transformers(kind, self.checkpoint, dtype="float32")().eval()


class Way(NamedTuple):
    """`generate` takes the encoder's inputs and the beams. `logits` takes one source and a text,
    and has a line for each of its tokens."""

    generate: Callable[[Arrays, int], Tokens]
    logits: Callable[[Arrays, Sequence[int]], np.ndarray]


def in_session(job: Job, precision: str | None, db: Registry) -> Way:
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


def in_generate(job: Job, precision: str | None, _: Registry) -> Way:
    """The library's own `generate` under `torch.compile`, by the manual's recipe."""
    torch.compiler.reset()
    transformers.logging.set_verbosity_error()
    torch._dynamo.config.recompile_limit = 64
    network, options = job.network(), {"freeze": True, "precision": precision}
    for part in (network, network.get_encoder()):
        part.forward = torch.compile(part.forward, backend="tunebook", options=options)
    network._reorder_cache = _reorder_own_tokens
    settings = network.generation_config
    settings.suppress_tokens = settings.begin_suppress_tokens = None

    @torch.inference_mode()
    def generated(inputs: Arrays, most: int, **wishes: Any) -> Any:
        wishes |= {"language": "en", "task": "transcribe"} if job.is_speech else {}
        tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
        return network.generate(**tensors, max_new_tokens=most, **wishes)

    def generate(inputs: Arrays, beams: int) -> Tokens:
        wishes = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
        rows = generated(inputs, MOST_TOKENS, **wishes).tolist()
        texts = (x[len(job.start) :] if x[: len(job.start)] == job.start else x for x in rows)
        return [[*itertools.takewhile(job.end.__ne__, x)] for x in texts]

    def logits(inputs: Arrays, text: Sequence[int]) -> np.ndarray:
        found = generated(inputs, len(text), output_logits=True, return_dict_in_generate=True)
        return _while_agreeing(torch.cat(found.logits).numpy(), text)

    return Way(generate, logits)


def _reorder_own_tokens(cache: Any, rows: torch.Tensor) -> Any:
    cache.self_attention_cache.reorder_cache(rows)  # A source's beams have heard the same.
    return cache


def _while_agreeing(logits: np.ndarray, text: Sequence[int]) -> np.ndarray:
    """A search that cannot be given a text has logits for it only as far as its own is the same."""
    return logits[: 1 + np.cumprod(logits.argmax(1) == text[: len(logits)]).sum()]


def in_ctranslate2(job: Job, precision: str | None) -> Way:
    kind = "Whisper" if job.is_speech else "Translator"
    model = ctranslate2.converted(kind, job.checkpoint, precision or "float32")

    def hear(inputs: Arrays, count: int, **options: Any) -> Any:
        features = ctranslate2.view(inputs["input_features"])
        # It generates at most half of `max_length`.
        options |= {"max_length": 2 * max(count, len(job.start)), "suppress_tokens": []}
        starts = [job.start] * features.shape[0]
        return model.generate(features, starts, suppress_blank=False, **options)

    def read(inputs: Arrays, **options: Any) -> Any:
        rows = map(job.tokenizer.convert_ids_to_tokens, ctranslate2.unpadded(inputs, "input_ids"))
        return model.translate_batch(list(rows), min_decoding_length=0, **options)

    def generate(inputs: Arrays, beams: int) -> Tokens:
        if job.is_speech:
            return [x.sequences_ids[0] for x in hear(inputs, MOST_TOKENS, beam_size=beams)]
        results = read(inputs, beam_size=beams, max_decoding_length=MOST_TOKENS)
        return [job.tokenizer.convert_tokens_to_ids(x.hypotheses[0]) for x in results]

    def logits(inputs: Arrays, text: Sequence[int]) -> np.ndarray:
        options = {"beam_size": 1, "return_logits_vocab": True}
        if job.is_speech:
            (result,) = hear(inputs, len(text), **options)
        else:
            (result,) = read(inputs, max_decoding_length=len(text), **options)
        found = np.stack([np.array(x).ravel() for x in result.logits[0]])[: len(text)]
        return _while_agreeing(found, text)

    return Way(generate, logits)


WAYS = {"session": in_session, "generate": in_generate}
_PRECISIONS = {"float32": None, "int8": "int8"}


def main(
    only: Names = tuple(CHECKPOINTS),
    precisions: Names = tuple(_PRECISIONS),
    ways: Names = tuple(WAYS),
    folder: Path = CACHE,
    db: Db = ":memory:",
    rounds: Count = 3,
) -> None:
    makers, wanted = harness.chosen(ways, WAYS), harness.chosen(precisions, _PRECISIONS)
    with Registry(db) as records:
        for job in (Job(name, folder) for name in harness.chosen(only, CHECKPOINTS)):
            truth = _truth(job)
            for label, precision in wanted.items():
                print(f"\n{job.name} in {label}", flush=True)
                made = {name: make(job, precision, records) for name, make in makers.items()}
                made["CTranslate2"] = in_ctranslate2(job, precision)
                _check(job, made, truth, is_exact=precision is None)
                for beams, batch in itertools.product((1, BEAMS), (1, BATCH)):
                    _race(job, made, batch, beams, rounds)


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
        return timeit.timeit(lambda: call(way), number=1)

    texts = {name: [*itertools.chain(*call(way))] for name, way in ways.items()}
    times = harness.self_timed({n: functools.partial(turn, x) for n, x in ways.items()}, rounds)
    *ours, peer = ways
    for name in ours:
        other = " other" * (texts[name] != texts[peer])
        notes = {name: f"{len(texts[name])} tokens", peer: f"{len(texts[peer])}{other} tokens"}
        label = f"  batch {batch}, {'greedy' if beams == 1 else f'{beams} beams'}, {name}"
        harness.report(label, {who: times[who] for who in notes}, notes)
