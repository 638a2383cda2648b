"""Write ResNet-18 with random weights, and made-up pictures for it: write_resnet.py FOLDER

FOLDER gets resnet.onnx, `samples` to tune on, and `others` to measure the plan's error on.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser


def resnet(widths: tuple[int, ...] = (64, 128, 256, 512), size: int = 224) -> onnx.ModelProto:
    lines: list[str] = []
    shapes: dict[str, tuple[int, ...]] = {"head": (1000, widths[-1])}

    def conv(name: str, x: str, before: int, after: int, taps: int, stride: int) -> None:
        shapes.update({f"{name}_w": (after, before, taps, taps), f"{name}_b": (after,)})
        window = f"pads = {[taps // 2] * 4}, strides = {[stride] * 2}"
        lines.append(f"[{name}] {name} = Conv <{window}> ({x}, {name}_w, {name}_b)")

    conv("stem", "image", 3, before := widths[0], 7, 2)
    lines.append("active = Relu (stem)")
    window = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"
    lines.append(f"[pool] x0 = MaxPool <{window}> (active)")
    for n, width in enumerate(np.repeat(widths, 2).tolist()):
        stride, skip = width // before, f"x{n}" if width == before else f"block{n}_skip"
        conv(f"block{n}_a", f"x{n}", before, width, 3, stride)
        lines.append(f"active{n} = Relu (block{n}_a)")
        conv(f"block{n}_b", f"active{n}", width, width, 3, 1)
        if width != before:
            conv(skip, f"x{n}", before, width, 1, stride)
        lines += [f"sum{n} = Add (block{n}_b, {skip})", f"x{n + 1} = Relu (sum{n})"]
        before = width
    lines += [f"[mean] mean = GlobalAveragePool (x{2 * len(widths)})", "flat = Flatten (mean)"]
    lines.append("[classes] logits = Gemm <transB = 1> (flat, head)")

    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> resnet (float[1, 3, {size}, {size}] image) '
        f"=> (float[1, 1000] logits) {{ {' '.join(lines)} }}"
    )
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(numpy_helper.from_array(values.astype("float32"), name))
    return model


def picture(seed: int, size: int = 224) -> np.ndarray:
    """Noise that is strongest at low frequencies, as photographs are."""
    noise = np.random.default_rng(seed).standard_normal((1, 3, size, size))
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    image = np.fft.irfft2(np.fft.rfft2(noise) / (frequency + 1 / size), (size, size))
    return (image / image.std()).astype("float32")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, seeds in {"samples": range(12), "others": range(12, 18)}.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            np.savez(folder / name / f"{seed}.npz", image=picture(seed))
    onnx.save(resnet(), folder / "resnet.onnx")
