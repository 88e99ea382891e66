"""A small PyTorch transformer, in which a test can plant a fault."""

import pytest


@pytest.fixture
def transformer(torch):
    nn = torch.nn

    class Attention(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.mix, self.out, self.scale, self.ahead = nn.Linear(width, 3 * width), nn.Linear(width, width), 0.25, 0

        def forward(self, x):
            q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.mix(x).chunk(3, -1))
            seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(self.ahead)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=self.scale)
            return self.out(mixed.transpose(1, 2).flatten(2))

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.norm, self.attention = nn.LayerNorm(width), Attention(width)
            self.up, self.act, self.down = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)

        def forward(self, x):
            x = x + self.attention(self.norm(x))
            return x + self.down(self.act(self.up(x)))

    class Transformer(nn.Module):
        def __init__(self, width=32):
            super().__init__()
            self.words, self.blocks = nn.Embedding(40, width), nn.ModuleList(Block(width) for _ in range(3))

        def forward(self, tokens, *, labels):
            x = self.words(tokens)
            for block in self.blocks:
                x = block(x)
            logits = x @ self.words.weight.T / 8
            return {"loss": nn.functional.cross_entropy(logits.float().transpose(1, 2), labels), "logits": logits}

    def make(dtype="float32"):
        torch.manual_seed(0)
        return Transformer().to(getattr(torch, dtype))

    make.tokens = torch.randint(40, (2, 24), generator=torch.Generator().manual_seed(0))
    return make


@pytest.fixture
def mlp(torch):
    def make(activation=torch.nn.GELU):
        torch.manual_seed(0)
        nn = torch.nn
        return nn.Sequential(nn.Linear(16, 32), activation(), nn.Linear(32, 16), nn.LayerNorm(16))

    make.x = torch.randn(24, 16, generator=torch.Generator().manual_seed(0))
    return make


@pytest.fixture
def steeper(torch):
    """An identity whose gradient is `factor` times what it should be."""

    class Steeper(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factor):
            context.factor = factor
            return x.clone()

        @staticmethod
        def backward(context, g):
            return context.factor * g, None  # guilty

    return Steeper.apply
