"""Train a model of your own with each criterion, in a loop of your own.

The "speech" is made up on the spot: each phone is a fixed vector, held for a few noisy frames.
"""

import random
from typing import Any

import torch
from torch import nn

import asrloss

WORDS = {
    "yes": [["Y", "EH", "S"]],
    "no": [["N", "OW"]],
    "help": [["HH", "EH", "L", "P"]],
    "left": [["L", "EH", "F", "T"]],
}
NUM_FEATURES = 16


class Model(nn.Module):
    def __init__(self, num_outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(NUM_FEATURES, 64, kernel_size=3, padding=1)
        self.output = nn.Linear(64, num_outputs)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        hidden = self.conv(features.transpose(1, 2)).transpose(1, 2).relu()
        return self.output(hidden).log_softmax(dim=-1)


def make_batch(
    lexicon: asrloss.Lexicon, sounds: torch.Tensor, size: int
) -> tuple[torch.Tensor, list[str], list[int]]:
    """Padded features (N, T, F), transcripts, and the frames of each utterance."""
    texts = [" ".join(random.choices(list(WORDS), k=random.randint(1, 4))) for _ in range(size)]
    features = []
    for text in texts:
        frames = [token for token in lexicon.encode(text) for _ in range(random.randint(3, 5))]
        features.append(sounds[frames] + 0.3 * torch.randn(len(frames), NUM_FEATURES))
    return nn.utils.rnn.pad_sequence(features, batch_first=True), texts, [len(f) for f in features]


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    lexicon = asrloss.Lexicon(WORDS)
    sounds = torch.randn(lexicon.num_tokens + 1, NUM_FEATURES)
    criteria: list[Any] = [
        asrloss.CTCLoss(lexicon=lexicon, reduction="frame", batch_first=True),
        asrloss.ASGLoss(lexicon=lexicon, reduction="frame", batch_first=True, num_replabels=1),
        asrloss.LFMMILoss(lexicon=lexicon, reduction="frame", batch_first=True),
    ]
    for criterion in criteria:
        model = Model(criterion.num_outputs)
        # ASG's transitions and LF-MMI's bigram are parameters of the criterion.
        optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], lr=0.01)
        for _ in range(300):
            features, texts, lengths = make_batch(lexicon, sounds, 16)
            loss = criterion(model(features), texts, lengths)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        features, texts, lengths = make_batch(lexicon, sounds, 100)
        with torch.no_grad():
            decoded = criterion.decode(model(features), lengths)
        right = sum(ids == lexicon.encode(text) for ids, text in zip(decoded, texts, strict=True))
        print(f"{type(criterion).__name__}: {right} of {len(texts)} new utterances decoded exactly")


if __name__ == "__main__":
    main()
