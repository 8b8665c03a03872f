"""Second implementations of well-known models, with their own names and habits, to port to and from."""

import torch
from torch import nn
from torch.nn import functional


def trained(model, seed=0):
    """The model with no two vectors alike, as training leaves it."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1 and tensor.is_floating_point():
                tensor += 0.3 * torch.rand(tensor.shape, generator=generator)
    return model.eval()


class HandNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.g, self.b, self.eps = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width)), 1e-5

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + self.eps).sqrt() * self.g + self.b


class OwnBlock(nn.Module):
    """Its attributes are where tests plant a difference."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale, self.window, self.branch, self.clip = heads, (width // heads) ** -0.5, 1000, 1.0, None
        self.order = ("values", "keys", "queries")
        self.before, self.between = HandNorm(width), nn.LayerNorm(width)
        self.values, self.keys, self.queries, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.grow, self.act, self.shrink = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)

    def forward(self, x):
        normed, length = self.before(x), x.shape[1]
        made = {name: getattr(self, name)(normed) for name in self.order}
        q, k, v = (made[name].unflatten(-1, (self.heads, -1)).transpose(1, 2) for name in ("queries", "keys", "values"))
        if self.clip:
            v = v.clamp(-self.clip, self.clip)
        visible = torch.ones(length, length, dtype=torch.bool, device=x.device).tril().triu(-self.window)
        weights = (q @ k.mT * self.scale).masked_fill(~visible, -torch.inf).softmax(-1)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        return x + self.branch * self.shrink(self.act(self.grow(self.between(x))))


class OwnGPT(nn.Module):
    """GPT-2 with a separate v, k and q, a norm written by hand, a sliced position table and an untied head."""

    def __init__(self, vocabulary=50, positions=16, width=32, heads=4, layers=3):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.randn(1, positions, width))
        self.stack = nn.Sequential(*(OwnBlock(width, heads) for _ in range(layers)))
        self.last, self.scores = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids):
        return self.scores(self.last(self.stack(self.tokens(ids) + self.places[:, : ids.shape[1]])))


class RootMeanSquare(nn.Module):
    def __init__(self, width, eps, offset):
        super().__init__()
        self.weight, self.eps, self.offset = nn.Parameter(torch.ones(width) - offset), eps, offset

    def forward(self, x):
        normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)
        return normed.type_as(x) * (self.offset + self.weight if self.offset else self.weight)


def rotate_neighbours(x, theta):
    """RoPE as Meta writes it, on (batch, tokens, heads, size): each two neighbours are one complex number."""
    speeds = theta ** -(torch.arange(0, x.shape[-1], 2, device=x.device) / x.shape[-1])
    angles = torch.outer(torch.arange(x.shape[1], device=x.device), speeds)[:, None]
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3).type_as(x)


class MetaLayer(nn.Module):
    def __init__(self, config, fused, offset, head_norms):
        super().__init__()
        width, inner, self.size = config.hidden_size, config.intermediate_size, config.head_dim
        self.kv_heads, self.fused, self.theta = config.num_key_value_heads, fused, 10000.0
        q_rows, kv_rows = config.num_attention_heads * self.size, self.kv_heads * self.size
        rows = {"wq": q_rows, "wk": kv_rows, "wv": kv_rows, "w1": inner, "w3": inner}
        for name, count in ({"wqkv": q_rows + 2 * kv_rows, "w31": 2 * inner} if fused else rows).items():
            self.add_module(name, nn.Linear(width, count, bias=False))
        self.wo, self.w2 = nn.Linear(q_rows, width, bias=False), nn.Linear(inner, width, bias=False)
        self.attention_norm, self.ffn_norm = (RootMeanSquare(width, config.rms_norm_eps, offset) for _ in range(2))
        self.q_norm, self.k_norm = (
            nn.RMSNorm(self.size, config.rms_norm_eps) if head_norms else nn.Identity() for _ in range(2)
        )

    def project(self, x):
        if not self.fused:
            return [layer(x).unflatten(-1, (-1, self.size)) for layer in (self.wq, self.wk, self.wv)]
        groups = self.wqkv(x).unflatten(-1, (self.kv_heads, -1, self.size))  # each group's queries, then its k and v
        return groups[..., :-2, :].flatten(2, 3), groups[..., -2, :], groups[..., -1, :]

    def forward(self, x):
        q, k, v = self.project(self.attention_norm(x))
        q, k = rotate_neighbours(self.q_norm(q), self.theta), rotate_neighbours(self.k_norm(k), self.theta)
        heads = (each.transpose(1, 2) for each in (q, k, v))
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.wo(attended.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(x)
        up, gate = self.w31(normed).chunk(2, -1) if self.fused else (self.w3(normed), self.w1(normed))
        return x + self.w2(functional.silu(gate) * up)


class MetaLlama(nn.Module):
    def __init__(self, config, fused=False, offset=0, head_norms=False):
        super().__init__()
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        layers = (MetaLayer(config, fused, offset, head_norms) for _ in range(config.num_hidden_layers))
        self.layers = nn.Sequential(*layers)
        self.norm = RootMeanSquare(config.hidden_size, config.rms_norm_eps, offset)
        self.output = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @torch.inference_mode()
    def forward(self, ids):
        return self.output(self.norm(self.layers(self.tok_embeddings(ids))))


class TorchViT(nn.Module):
    """A ViT of torch's own layers, which cuts its patches by hand, with their channels last."""

    def __init__(self, config):
        super().__init__()
        width, self.patch = config.hidden_size, config.patch_size
        self.project = nn.Linear(3 * self.patch**2, width)
        self.token = nn.Parameter(torch.randn(width))
        self.places = nn.Parameter(torch.randn((config.image_size // self.patch) ** 2 + 1, width))
        layer = nn.TransformerEncoderLayer(
            width, config.num_attention_heads, config.intermediate_size, 0.1, "gelu", config.layer_norm_eps, True, True
        )
        norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.encoder = nn.TransformerEncoder(layer, config.num_hidden_layers, norm, enable_nested_tensor=False)
        self.head = nn.Conv1d(width, config.num_labels, 1)

    def forward(self, image):
        patches = image.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch).permute(0, 2, 3, 4, 5, 1)
        x = self.project(patches.flatten(3).flatten(1, 2))
        x = torch.cat([self.token.expand(len(x), 1, -1), x], 1) + self.places
        return self.head(self.encoder(x)[:, 0, :, None])[..., 0]


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Basic(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 or inputs != outputs else nn.Identity()
        self.one, self.two = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return functional.relu(self.skip(x) + self.two(self.act(self.one(x))))


class OwnResNet(nn.Module):
    """It takes each shortcut before the main path, and transformers takes it after."""

    def __init__(self, config):
        super().__init__()
        widths = [config.embedding_size, *config.hidden_sizes]
        self.stem = nn.Sequential(convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential()
        for stage, depth in enumerate(config.depths):
            self.blocks.append(Basic(widths[stage], widths[stage + 1], 2 if stage else 1))
            self.blocks.extend(Basic(widths[stage + 1], widths[stage + 1], 1) for _ in range(depth - 1))
        self.weights = nn.Parameter(torch.randn(widths[-1], config.num_labels))
        self.offsets = nn.Parameter(torch.zeros(config.num_labels))

    def forward(self, image):
        return self.blocks(self.stem(image)).mean((2, 3)) @ self.weights + self.offsets
