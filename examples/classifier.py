"""A small text classifier around an encoder, which the examples share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.corpus import PACKAGES, PAD
from prenorm import Encoder, Select, pool

MAX_WORDS = 128


class Classifier(nn.Module):
    def __init__(self, vocabulary_size: int, encoder: Encoder | None = None) -> None:
        super().__init__()
        self.encoder = encoder or Encoder(num_layers=2, d_model=128, num_heads=4, d_ff=512)
        width = self.encoder.d_model
        self.words = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(MAX_WORDS, width)
        self.head = nn.Linear(width, len(PACKAGES))
        nn.init.normal_(self.words.weight, std=0.05)
        nn.init.normal_(self.positions.weight, std=0.01)

    def embed(self, ids: Tensor) -> Tensor:
        return self.words(ids) + self.positions.weight[: ids.shape[1]]

    def forward(
        self, ids: Tensor, need_weights: bool | Select = False
    ) -> tuple[Tensor, list | None]:
        """(B, T) word ids -> the logits (B, classes), and the maps if they are asked for."""
        mask = ids == PAD
        hidden, maps = self.encoder(self.embed(ids), mask, need_weights=need_weights)
        return self.head(pool(hidden, mask)), maps


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor, labels: Tensor
) -> float:
    loss = F.cross_entropy(model(ids)[0].float(), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@torch.no_grad()
def accuracy(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> float:
    model.eval()
    right = torch.cat([model(ids)[0].argmax(1) == labels for ids, labels in batches])
    return right.float().mean().item()
