"""The models. Each takes a minibatch's inputs and labels, and returns its mean cost."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from reproduce.layers import Dropout, SparseLinear, nonzero_places, uniform_int16


class Classifier(nn.Module):
    """Cross-entropy, plus `l2` / 2 times the squared norm of the parameters."""

    def __init__(self, *layers: nn.Module, l2: float = 0) -> None:
        super().__init__()
        self.layers, self.l2 = nn.Sequential(*layers), l2

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        cost = cross_entropy(self.layers(inputs), labels)
        if self.l2:
            cost = cost + self.l2 / 2 * sum(p.view(-1).dot(p.view(-1)) for p in self.parameters())
        return cost


def softmax_regression(l2: float) -> nn.Module:
    return Classifier(nn.Linear(784, 10), l2=l2)


def mlp(input_dropout: float = 0, hidden_dropout: float = 0, l2: float = 0) -> nn.Module:
    linear = SparseLinear if hidden_dropout else nn.Linear
    return Classifier(
        Dropout(input_dropout),
        *(linear(784, 1000), nn.ReLU(inplace=True), Dropout(hidden_dropout)),
        *(linear(1000, 1000), nn.ReLU(inplace=True), Dropout(hidden_dropout)),
        nn.Linear(1000, 10),
        l2=l2,
    )


def convnet(input_dropout: float = 0, hidden_dropout: float = 0) -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        # ReLU commutes with the maximum, and has a quarter of the work after it.
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 5, padding=2), nn.MaxPool2d(3, 2), nn.ReLU(inplace=True)
        )

    model = Classifier(
        Dropout(input_dropout),
        *(stage(3, 64), stage(64, 64), stage(64, 128), nn.Flatten()),
        *(nn.Linear(128 * 3 * 3, 1000), nn.ReLU(inplace=True), Dropout(hidden_dropout)),
        nn.Linear(1000, 10),
    )
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return, unused-ignore]


class BagOfWordsRegression(nn.Module):
    """Logistic regression on rows of word numbers. Word 0 is padding."""

    def __init__(self, vocabulary: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(vocabulary))
        self.bias = nn.Parameter(torch.zeros(1))
        self.dropout = Dropout(dropout)

    def forward(self, words: Tensor, labels: Tensor) -> Tensor:
        # A CPU skips the padding. A CUDA graph needs fixed sizes, and gives it the weight 0.
        if words.is_cpu:
            places = nonzero_places(words)
        else:
            places = torch.arange(words.numel(), device=words.device)
        weights = pad(self.weight, (1, 0)).gather(0, words.take(places).long())
        rows = places // words.shape[1]
        scores = self.bias.expand(len(words)).scatter_add(0, rows, self.dropout(weights))
        return binary_cross_entropy_with_logits(scores, labels.float())


class VariationalAutoencoder(nn.Module):
    """Its cost is the negative variational bound in nats, on pixels sampled to 0 or 1."""

    def __init__(self, hidden: int, latents: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(784, hidden), nn.Softplus(), nn.Linear(hidden, 2 * latents)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latents, hidden), nn.Softplus(), nn.Linear(hidden, 784)
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        pixels = uniform_int16(images).float().lt_((images - 0.5).mul_(2**16))
        mean, log_variance = self.encoder(pixels).float().chunk(2, dim=1)  # despite autocast
        scores = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence: Tensor = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        error = binary_cross_entropy_with_logits(scores, pixels, reduction="sum")
        return (error + divergence) / len(images)


class LanguageModel(nn.Module):
    """A causal transformer of two layers. Most rows of its embedding get no gradient in a step."""

    VOCABULARY, LENGTH, WIDTH = 2048, 32, 64

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(self.VOCABULARY, self.WIDTH)
        self.positions = nn.Parameter(torch.zeros(self.LENGTH, self.WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                self.WIDTH, 2, 4 * self.WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(self.WIDTH), nn.Linear(self.WIDTH, self.VOCABULARY))

    def forward(self, words: Tensor, next_words: Tensor) -> Tensor:
        hidden: Tensor = self.words(words) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(self.LENGTH, device=words.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return cross_entropy(self.head(hidden).flatten(0, 1), next_words.flatten())
