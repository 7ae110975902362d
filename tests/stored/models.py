"""The PyTorch classes in the stored samples. Their pickles name this module, so it must not move."""

from torch import nn
from torch.nn import functional as F

VOCABULARY_SIZE = 23
FEATURE_COUNT = 8


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(FEATURE_COUNT, 12, bias=False)
        self.up = nn.Linear(FEATURE_COUNT, 12, bias=False)
        self.activation = nn.SiLU()
        self.down = nn.Linear(12, FEATURE_COUNT, bias=False)

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


class LanguageModel(nn.Module):
    """It has one module of each kind that `fuse` changes."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, FEATURE_COUNT)
        self.gated_mlp = nn.Sequential(nn.RMSNorm(FEATURE_COUNT, eps=1e-5), GatedMLP())
        self.mlp = nn.Sequential(
            nn.LayerNorm(FEATURE_COUNT), nn.Linear(FEATURE_COUNT, 12), nn.GELU(), nn.Linear(12, FEATURE_COUNT)
        )
        self.head = nn.Linear(FEATURE_COUNT, VOCABULARY_SIZE)

    def forward(self, tokens, labels=None):
        hidden = self.embedding(tokens)
        hidden = hidden + self.gated_mlp(hidden)
        hidden = hidden + self.mlp(hidden)
        logits = self.head(hidden)
        return F.cross_entropy(logits.view(-1, VOCABULARY_SIZE), labels.view(-1)), logits
