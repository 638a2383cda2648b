"""The networks of the benchmarks. An entry in `PRETRAINED` adds one to `scripts/bench plans`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.catalogue import files, inputs, modules, quality
from scripts.benchmarks.catalogue.modules import from_transformers
from scripts.benchmarks.harness import Engine, Feeds
from scripts.benchmarks.peers import ctranslate2

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
BERT = "google-bert/bert-base-uncased"
WHISPER = "openai/whisper-tiny"


@dataclass(frozen=True)
class Network:
    file: Callable[[], Path]
    # Plans are searched on the first half and judged on the second, so the two share nothing.
    inputs: Callable[[], list[Feeds]]
    # The peers quantise a transformer's activations as they come, and calibrate all others.
    is_transformer: bool = True
    # From one of CTranslate2's compute types to its engine for this network
    ctranslate2: Callable[[str], Engine] | None = None
    # What users would notice: a phrase, from our engine, the exact one and the unseen inputs
    quality: Callable[[Engine, Engine, Sequence[Feeds]], str] | None = None
    # What the file was exported from, and the names of its inputs' dynamic axes
    module: Callable[[], Any] | None = None
    axes: Sequence[str | None] = ()
    # The rest is for `precisions`: sizes to fix, sizes to tune at, and a published `int8` file.
    fixed: Mapping[str, int] = field(default_factory=dict)
    tuned_at: Mapping[str, list[int]] | None = None
    int8_file: Callable[[], Path] | None = None


def exported(
    name: str,
    module: Callable[[], Any],
    stream: Callable[[], list[Feeds]],
    axes: Sequence[str | None] = (),
    pooled: bool = False,
    **fields: Any,
) -> Network:
    """A PyTorch module's first output. `pooled` takes its mean over the real tokens."""

    def whole() -> Any:
        return files.FirstOutput(module(), list(stream()[0]), pooled).eval()

    file = partial(files.exported, name, whole, stream, axes)
    return Network(file, stream, module=whole, axes=axes, **fields)


def embedder(name: str, checkpoint: str, has_ctranslate2: bool = True) -> Network:
    """A text encoder with mean pooling, on unsorted batches of eight sentences."""
    return exported(
        f"{name}-pooled",
        from_transformers("AutoModel", checkpoint),
        partial(inputs.sentence_batches, checkpoint),
        ("batch", "length"),
        pooled=True,
        ctranslate2=partial(ctranslate2.encoder, checkpoint) if has_ctranslate2 else None,
        quality=partial(quality.same_neighbours, checkpoint),
    )


# Trained weights and real inputs
PRETRAINED = {
    "minilm": embedder("minilm", MINILM),
    "mpnet": embedder("mpnet", MPNET, has_ctranslate2=False),
    "vit": exported(
        "vit",
        from_transformers("ViTForImageClassification", VIT),
        partial(inputs.photographs, [0.5] * 3, [0.5] * 3),
    ),
    "resnet50": exported("resnet50", modules.resnet50, inputs.photographs, is_transformer=False),
    "whisper": exported(
        "whisper",
        partial(modules.whisper_encoder, WHISPER),
        inputs.spectra,
        ctranslate2=partial(ctranslate2.whisper_encoder, WHISPER),
        quality=partial(quality.same_transcripts, WHISPER),
    ),
}

RANKING = exported(
    "reranker-pooled",
    from_transformers("AutoModelForSequenceClassification", RERANKER),
    partial(inputs.sentence_batches, RERANKER, query=inputs.QUERY),
    ("batch", "length"),
    ctranslate2=partial(ctranslate2.encoder, RERANKER, gives="classes"),
)

BERT_BASE = exported(
    "bert_base", from_transformers("BertModel", BERT), lambda: [{"x": np.ones((1, 128), np.int64)}]
)

# The compiler was designed around these. Their inputs are made up.
FAMILIAR = {
    "resnet18": Network(files.resnet18, inputs.pictures, is_transformer=False, fixed={"batch": 1}),
    "minilm": Network(
        files.minilm,
        inputs.random_batches,
        tuned_at={"batch_size": [1, 8], "sequence_length": [24, 160]},
        int8_file=partial(files.minilm, "model_quantized"),
    ),
}

# These had no part in its design. Their inputs are made up, and so are their weights unless a
# checkpoint is named.
UNSEEN = {
    "efficientnet": exported(
        "efficientnet", modules.efficientnet_b0, inputs.pictures, is_transformer=False
    ),
    "convnext": exported(
        "convnext",
        from_transformers(
            "ConvNextForImageClassification", num_labels=1000, layer_scale_init_value=0.5
        ),
        inputs.pictures,
        is_transformer=False,
    ),
    "swin": exported(
        "swin",
        from_transformers(
            "SwinForImageClassification",
            "microsoft/swin-tiny-patch4-window7-224",
            attn_implementation="eager",  # PyTorch cannot export the other.
        ),
        inputs.pictures,
    ),
    "segformer": exported(
        "segformer",
        from_transformers("SegformerForSemanticSegmentation", num_labels=150),
        partial(inputs.noise, "image", (1, 3, 512, 512)),
    ),
    "mpnet": exported(
        "mpnet",
        from_transformers("MPNetModel", MPNET),
        inputs.six_batches,
        ("batch", "length"),
        tuned_at={"batch": [1], "length": [24, 160]},
    ),
    "whisper": exported(
        "whisper",
        partial(modules.whisper_encoder, WHISPER),
        partial(inputs.noise, "spectrum", (1, 80, 3000)),
    ),
}
