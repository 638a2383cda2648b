"""Small networks as `torch.onnx.export` writes them, against PyTorch's own results."""

import warnings

import numpy as np
import pytest

import tuner

torch = pytest.importorskip("torch", reason="PyTorch comes with the bench extra")
pytest.importorskip("onnxscript", reason="PyTorch's exporter needs it")
nn, functional = torch.nn, torch.nn.functional


def _unit(before, after, kernel, stride=1, groups=1, activation=nn.ReLU6):
    conv = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(after)
    nn.init.uniform_(norm.running_mean, -1, 1)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return nn.Sequential(conv, norm, activation())


class Mobile(nn.Module):
    """An inverted residual with squeeze and excitation."""

    def __init__(self):
        super().__init__()
        self.stem = _unit(3, 8, 3, 2, activation=nn.Hardswish)
        self.wide = nn.Sequential(_unit(8, 24, 1), _unit(24, 24, 3, groups=24, activation=nn.SiLU))
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 6, 1), nn.ReLU(), nn.Conv2d(6, 24, 1)
        )
        self.narrow = _unit(24, 8, 1, activation=nn.Identity)
        self.head = nn.Sequential(nn.AvgPool2d(3), nn.Flatten(), nn.Dropout(), nn.Linear(72, 5))

    def forward(self, x):
        x = self.stem(x)
        y = self.wide(x)
        return self.head(x + self.narrow(y * functional.hardsigmoid(self.gate(y))))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.low = _unit(3, 8, 3), _unit(8, 16, 3, activation=nn.LeakyReLU)
        self.up, self.norm = nn.ConvTranspose2d(16, 8, 2, 2), nn.GroupNorm(2, 8)
        self.out = nn.Conv2d(32, 2, 3, padding=1)

    def forward(self, x):
        top = self.top(x)
        low = self.low(functional.max_pool2d(top, 2))
        resized = functional.interpolate(low, scale_factor=2, mode="bilinear")
        return self.out(torch.cat([top, self.norm(self.up(low)), resized], 1)).softmax(1)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 6, 6)
        self.token, self.places = (nn.Parameter(torch.randn(1, n, 32)) for n in (1, 10))
        self.block = nn.TransformerEncoderLayer(
            32, 4, 48, activation="gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.places
        return self.head(self.block(x)[:, 0])


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(40, 32)
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.norm = nn.LayerNorm(32)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = (f(x).view(*ids.shape, 4, 8).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, (ids > 0)[:, None, None, :])
        return self.norm(x + self.out(mixed.transpose(1, 2).reshape(x.shape)))


def _images(batch, length):
    return torch.randn(batch, 3, 18, 18)


def _words(batch, length):
    ids = torch.randint(1, 50, (batch, length))
    ids[0, length // 2 + 1 :] = 0
    return ids


@pytest.mark.parametrize(
    ("kind", "sample", "options", "most_layers"),
    [
        (Mobile, _images, {"dynamo": False, "opset_version": 11}, 9),
        (UNet, _images, {}, 9),
        (Vision, _images, {}, 10),
        (Vision, _images, {"dynamo": False, "opset_version": 14}, 10),
        (Text, _words, {}, 6),
        (Text, _words, {"opset_version": 23}, 6),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
@pytest.mark.sampled
def test_exported_network(kind, sample, options, most_layers, tmp_path):
    torch.manual_seed(0)
    network, path = kind().eval(), tmp_path / "network.onnx"
    axes = {0: "batch", 1: "length"} if sample is _words else {0: "batch"}
    legacy = "dynamo" in options
    dynamic = {"dynamic_axes": {"x": axes}} if legacy else {"dynamic_shapes": (axes,)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["y"], "verbose": False}
        torch.onnx.export(network, (sample(2, 7),), path, **names, **dynamic, **options)

    model = tuner.load_onnx(path)
    assert set(model.dims) == set(axes.values())
    run = tuner.compile(model)
    for sizes in ((1, 5), (3, 19)):
        x = sample(*sizes)
        expected = network(x).detach().numpy()
        np.testing.assert_allclose(run({"x": x.numpy()})["y"], expected, atol=1e-4, strict=True)
    assert len(model.layers) <= most_layers
