"""ATen's operators through `torch.compile`, against PyTorch's own results."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch comes with the torch extra")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error::registry.errors.FallbackWarning")


def elementwise(x, n):
    unary = torch.abs, torch.ceil, torch.floor, torch.round, torch.sign, torch.erf, torch.isnan
    gates = F.silu, F.mish, F.elu, F.selu, F.hardswish, F.hardsigmoid, F.relu6, F.leaky_relu
    return (
        *(f(x * 3) for f in (*unary, *gates)),
        *(F.softplus(x * 9, 2), F.gelu(x, approximate="tanh"), (x * x + 1).rsqrt(), 2**x, x**3),
        *(x % 0.7, x.fmod(-0.7), x.clamp(max=0.2), torch.add(x, n[0], alpha=2), 1 - x),
        torch.where(x > 0.1, x, -torch.inf),
    )


def integers(x, n):
    return (
        *(n // -3, n % -3, n.fmod(3), n.div(3, rounding_mode="trunc"), n / 2, n * 0.5, n**2),
        *(~n, n & 6, (n > 0) ^ (n < 3), ~(n == 1), n > 1.5, n.bool() + (n > 2), n.sum(1)),
        *((x * 4).int(), x.bool(), n.byte(), (n > 0).sum(), (n > 7).any(1), (n > -8).all()),
        *(n.cumsum(1), (n > 0).cumsum(0), n.clamp(-1, 2), n.abs().float().log(), n.sigmoid()),
    )


def movement(x, n):
    written = x.clone()
    written[:, 1:3] = 7
    written[0] += 1
    return (
        *(x.flip(1, 3) + 1, x[:, ::2, 1:, -3:] * 2, x.roll(2, 3), x.repeat(1, 2, 1, 2), written),
        *(torch.cat([x, n[0].expand_as(x)], 1), torch.stack(x.unbind(1), -1), x.tril(1)),
        *(F.pad(x, (1, -2, 0, 3), value=2), F.pad(x, (2, 1, 1, 0), "reflect"), x[:, 1, None] + 1),
        *(x[..., n % 6], x[:, n % 4, :, n % 6], x[:, :, n % 3, n % 6], F.pixel_shuffle(x, 2)),
        *(x[0, 0].gather(1, n % 6), F.embedding(n % 3, x[0, 0]), torch.arange(2, 9, 3) * x.sum()),
    )


def reductions(x, n):
    return (
        *(x.sum(), x.mean((0, 2)), x.amax(-1, True), *x.min(1), x.argmax(), x.var(1), x.std()),
        *(x.softmax(1), x.log_softmax(-1), F.layer_norm(x, x.shape[2:]), F.group_norm(x, 2)),
        *(F.rms_norm(x, [6]), x.logsumexp(2), x.cumsum(2), F.normalize(x), x.norm(dim=(1, 2))),
    )


def products(x, n):
    w, q = x[0].reshape(-1, 6)[:5], x * 0.5
    attend = F.scaled_dot_product_attention
    return (
        *(F.linear(x, w, w[:, 0]), x @ w[0], x @ x.mT, torch.einsum("abij,abkj->aik", x, q)),
        *(torch.addmm(w[0], w[:, :5], w, beta=2, alpha=0.5), attend(x, q, x, is_causal=True)),
        *(attend(x, q, q, x[..., :1] > 0), attend(x, q[:, :2], x[:, :2], enable_gqa=True)),
    )


def windows(x, n):
    w = x[:2, :, :3, :3]
    return (
        *(F.conv2d(x, w, None, (2, 1), 1), F.conv2d(x, w[:, :2], None, 1, 2, 2, 2)),
        *(
            F.conv_transpose2d(x, w.transpose(0, 1), None, 2, 1, 1),
            F.conv1d(x[0], w[:, :1, 0].expand(2, x.shape[2], 3)),
        ),
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 2, 1, 1), x.mean((2, 3), True)),
        *(F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 4), mode="bilinear")),
        *(F.grid_sample(x, x[..., :2], align_corners=False), F.adaptive_avg_pool2d(x, (1, 3))),
    )


def updates(x, n):
    """The long sort starts with 0, which makes the least code that a merge can meet."""
    rows, places, y = x[0, 0], n % 5, x.clone()
    y[:, n[0] % 4, 1], y[..., ::2], y[x > 1] = 3, x[..., 3:], 0
    return (
        *(
            y,
            rows.scatter_add(0, places, rows),
            rows.scatter_reduce(0, places, rows, "amax", include_self=False),
        ),
        *(rows.index_add(1, n[0] % 6, rows, alpha=2), rows.index_fill(0, places[0] - 5, 7)),
        *(
            *n.sort(descending=True, stable=True),
            *(n - n[0, 0]).repeat(5, 1).view(-1).sort(stable=True),
            *x.topk(2, 2),
        ),
    )


@pytest.mark.parametrize(
    "f", [elementwise, integers, movement, reductions, products, windows, updates]
)
def test_all_of_these_are_compiled(f):
    x, n = torch.randn(2, 4, 5, 6), torch.randint(-8, 9, (3, 6))
    compiled = torch.compile(f, backend="tunebook", fullgraph=True)
    torch.testing.assert_close(compiled(x, n), f(x, n), rtol=1e-4, atol=1e-5)
    with torch.profiler.profile() as profile:
        compiled(x, n)
    moves = {"detach", "empty", "to", "permute", "as_strided", "view", "lift_fresh", "alias"}
    names = {e.name.removeprefix("aten::") for e in profile.events() if e.name.startswith("aten::")}
    assert not {name for name in names - moves if not name.startswith("resolve_")}


@pytest.mark.parametrize("f", [movement, reductions])
@pytest.mark.sampled
def test_with_dynamic_sizes(f):
    compiled, n = torch.compile(f, backend="tunebook"), torch.randint(-8, 9, (3, 6))
    for batch, rows in ((2, 5), (3, 9)):
        x = torch.randn(batch, 4, rows, 6)
        torch._dynamo.maybe_mark_dynamic(x, [0, 2])
        torch.testing.assert_close(compiled(x, n), f(x, n), rtol=1e-4, atol=1e-5)
