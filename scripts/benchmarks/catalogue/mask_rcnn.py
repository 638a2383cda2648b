"""Exports torchvision's Mask R-CNN to ONNX at its default size, with a photograph as its input.

The backbone is a trained ResNet-50. The pyramid and the heads are seeded, and scaled so that the
photograph has a few dozen detections. Run this in an environment with torchvision, onnx,
safetensors and huggingface_hub:

    python scripts/benchmarks/catalogue/mask_rcnn.py photograph.png mask_rcnn.onnx

The input is written beside the model, as mask_rcnn.npy.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

# The deviation of the last layers' results, which is 1 for all the others.
_SPREADS = {"bbox_pred": 0.3, "cls_logits": 2.0, "cls_score": 3.0, "mask_fcn_logits": 3.0}
_CANDIDATES = 60  # The pairs of a box and a class that pass the threshold


def network(image: torch.Tensor) -> Any:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    torch.manual_seed(0)
    # That is maskrcnn_resnet50_fpn as it is built for trained weights, with frozen batch norms.
    module = MaskRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), 91).eval()
    trained = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    body = module.backbone.body
    body.load_state_dict({name: trained[name] for name in body.state_dict()})
    kinds = torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear
    seeded = {
        layer: name.split(".")[-1]
        for name, layer in module.named_modules()
        if isinstance(layer, kinds) and not name.startswith("backbone.body")
    }

    def calibrate(layer: Any, inputs: Any, result: torch.Tensor) -> torch.Tensor:
        if (name := seeded.pop(layer, None)) is None:
            return result
        means = result.transpose(0, 1).flatten(1).mean(1)
        scale = _SPREADS.get(name, 1.0) / result.transpose(0, 1).flatten(1).std(1).mean()
        layer.weight *= scale
        layer.bias.copy_((layer.bias - means) * scale)
        if name == "cls_score":
            _raise_background(layer, layer.forward(*inputs), module.roi_heads.score_thresh)
        return layer.forward(*inputs)

    hooks = [layer.register_forward_hook(calibrate) for layer in seeded]
    module([image])
    for hook in hooks:
        hook.remove()
    return module


def _raise_background(layer: Any, logits: torch.Tensor, threshold: float) -> None:
    while (logits.softmax(1)[:, 1:] > threshold).sum() > _CANDIDATES:
        logits[:, 0] += 0.1
        layer.bias[0] += 0.1


@torch.no_grad()
def export(photograph: Path, model: Path) -> None:
    from PIL import Image

    pixels = np.asarray(Image.open(photograph).convert("RGB"), "float32") / 255
    image = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    model.parent.mkdir(parents=True, exist_ok=True)
    np.save(model.with_suffix(".npy"), image)
    axes = {name: {0: "detections"} for name in ("boxes", "labels", "scores", "masks")}
    torch.onnx.export(
        network(torch.from_numpy(image)),
        ([torch.from_numpy(image)],),
        model,
        input_names=["image"],
        output_names=["boxes", "labels", "scores", "masks"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    export(*map(Path, sys.argv[1:]))
