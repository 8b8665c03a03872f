"""Small models to trace. `Fused` and `Split` compute the same from the same weights, and share no module name."""

from tests import needs

torch = needs.package("torch")
nn, F = torch.nn, torch.nn.functional

WIDTH, HEADS, LAYERS, WORDS = 32, 4, 4, 50
FAULTS = ("activation", "epsilon", "scale", "mask", "transposed square", "swapped q and k")


class LeNet(nn.Module):
    """It is made for images of 28 x 28."""

    def __init__(self):
        super().__init__()
        self.conv1, self.pool1 = nn.Conv2d(1, 6, 5, padding=2), nn.MaxPool2d(2)
        self.conv2, self.pool2 = nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)
        self.relu, self.fc = nn.ReLU(inplace=True), nn.Linear(400, 10)

    def forward(self, x):
        x = self.pool1(self.relu(self.conv1(x)))
        x = self.pool2(self.relu(self.conv2(x)))
        return self.fc(x.view(len(x), -1))


class Wired(nn.Module):
    """Modules by name, and a function of the model and the inputs as its forward pass."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class FusedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.qkv, self.proj = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ln_2, self.fc, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = map(heads, self.qkv(self.ln_1(x)).chunk(3, -1))
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.out(F.gelu(self.fc(self.ln_2(x))))


class Fused(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.wte, self.h = nn.Embedding(WORDS, WIDTH), nn.Sequential(*(FusedBlock() for _ in range(LAYERS)))
        self.ln_f, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            weight.data = torch.randn(weight.shape, generator=generator) * 0.15 + ("ln" in name and "weight" in name)

    def forward(self, ids):
        return self.head(self.ln_f(self.h(self.wte(ids))))


def loaded(module, weight, bias):
    module.load_state_dict({"weight": weight.reshape(module.weight.shape), "bias": bias})
    return module


def norm_like(norm):
    return loaded(nn.LayerNorm(WIDTH), norm.weight, norm.bias)


class SplitBlock(nn.Module):
    """With separate q, k and v, attention written out, and an MLP of convolutions that has its channels first."""

    def __init__(self, block):
        super().__init__()
        self.before, self.between = norm_like(block.ln_1), norm_like(block.ln_2)
        parts = zip(block.qkv.weight.chunk(3), block.qkv.bias.chunk(3), strict=True)
        self.query, self.key, self.value = (loaded(nn.Linear(WIDTH, WIDTH), *part) for part in parts)
        self.softmax, self.mix = nn.Softmax(-1), loaded(nn.Linear(WIDTH, WIDTH), block.proj.weight, block.proj.bias)
        self.mlp = nn.Sequential(
            loaded(nn.Conv1d(WIDTH, 2 * WIDTH, 1), block.fc.weight, block.fc.bias),
            nn.GELU(),
            loaded(nn.Conv1d(2 * WIDTH, WIDTH, 1), block.out.weight, block.out.bias),
        )
        self.scale, self.sees_ahead = (WIDTH / HEADS) ** -0.5, 0

    def forward(self, x):
        normed = self.before(x)
        q, k, v = heads(self.query(normed)), heads(self.key(normed)), heads(self.value(normed))
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1 + self.sees_ahead)
        weights = self.softmax((q @ k.mT * self.scale).masked_fill(hidden, -torch.inf))
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.between(x).mT).mT

    def plant(self, fault):
        if fault == "activation":
            self.mlp[1] = nn.GELU("tanh")
        elif fault == "epsilon":
            self.between.eps = 1e-4
        elif fault == "scale":
            self.scale = WIDTH**-0.5
        elif fault == "mask":
            self.sees_ahead = 1
        elif fault == "transposed square":
            self.value.weight.data = self.value.weight.data.T
        else:
            assert fault == "swapped q and k"
            self.query, self.key = self.key, self.query


class Split(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.tokens = nn.Embedding.from_pretrained(fused.wte.weight.detach().clone())
        self.blocks, self.last = nn.ModuleList(map(SplitBlock, fused.h)), norm_like(fused.ln_f)
        self.scores = loaded(nn.Linear(WIDTH, WORDS), fused.head.weight, fused.head.bias)

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return {"logits": self.scores(self.last(x))}


def token_ids(seed=0):
    return torch.randint(WORDS, (2, 12), generator=torch.Generator().manual_seed(seed))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


# Each uses two ids on a tensor of 2 x 3 x 5.
INDEXING = {
    "embedding": lambda x, ids: F.embedding(ids, x[0]),
    "embedding, table first": lambda x, ids: torch.embedding(x[0], ids),
    "embedding_bag": lambda x, ids: F.embedding_bag(ids, x[0], ids[:1] * 0),
    "cross_entropy": lambda x, ids: F.cross_entropy(x[:, 0], ids),
    "nll_loss": lambda x, ids: F.nll_loss(x[:, 0], ids, ignore_index=6),
    "probabilities": lambda x, ids: F.binary_cross_entropy(ids / 4, x[:, 0, 0]),
    "probabilities as labels": lambda x, ids: F.binary_cross_entropy(x[:, 0, 0], target=ids / 4),
    "one_hot": lambda x, ids: F.one_hot(ids, 4),
    "index_select": lambda x, ids: x.index_select(-1, ids),
    "index_add_": lambda x, ids: x.clone().index_add_(1, ids, x[:, :2]),
    "index_copy": lambda x, ids: x.index_copy(1, ids, x[:, :2]),
    "index_fill": lambda x, ids: x.index_fill(1, ids, 0),
    "index_reduce": lambda x, ids: x.index_reduce(1, ids, x[:, :2], "amax"),
    "gather": lambda x, ids: torch.gather(input=x, dim=2, index=ids[None, None]),
    "scatter_": lambda x, ids: x.clone().scatter_(1, ids[None, None], 2.0),
    "scatter_add": lambda x, ids: x.scatter_add(1, ids[None, None], x),
    "scatter_reduce": lambda x, ids: x.scatter_reduce(2, ids[None, None], x, "amax"),
    "index_put": lambda x, ids: x.index_put((ids.abs() % 2, ids), x[0, 0]),
    "x[ids]": lambda x, ids: x[ids],
    "x[..., ids]": lambda x, ids: x[..., ids],
    "x[None, 0, ids]": lambda x, ids: x[None, 0, ids],
    "x[mask, ids]": lambda x, ids: x[torch.eye(2, 3, dtype=torch.bool, device=x.device), ids],
    "x[:, list]": lambda x, ids: x[:, ids.tolist()],
    "x[:, ids] = 0": lambda x, ids: x.clone().__setitem__((slice(None), ids), 0),
}
