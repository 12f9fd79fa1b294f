"""Puts a gradient-reversal head on a pretrained DistilBERT, ships it, and fine-tunes the file.

The encoder should learn whether a sentence praises or complains, and forget whether it is about a film or a meal.
This needs `pip install transformers`, and downloads the model from Hugging Face. Give another name or a folder as the
argument to use that one.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import gradwright as gw

# A sentence, whether it praises, and whether it is about a meal.
SENTENCES = [
    ("A moving film, with a perfect ending.", 1, 0),
    ("The actors were wonderful.", 1, 0),
    ("A dull plot that goes nowhere.", 0, 0),
    ("I left the cinema after an hour.", 0, 0),
    ("The soup was rich and delicious.", 1, 1),
    ("Lovely fresh bread.", 1, 1),
    ("Cold fish, and a rude waiter.", 0, 1),
    ("The cake was stale.", 0, 1),
]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        return features.view_as(features)

    @staticmethod
    def backward(ctx, grad):
        return -0.1 * grad


class Adapted(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)
        self.opinion, self.topic = (nn.Linear(self.encoder.config.hidden_size, 2) for _ in range(2))

    def forward(self, input_ids, attention_mask):
        features = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state[:, 0]
        return self.opinion(features), self.topic(Reverse.apply(features))


def main(name="distilbert/distilbert-base-uncased"):
    torch.manual_seed(0)
    texts, opinions, topics = zip(*SENTENCES, strict=True)
    tokenize = AutoTokenizer.from_pretrained(name)

    def batch(texts):
        tokens = tokenize(list(texts), padding=True, return_tensors="pt")
        return tokens["input_ids"], tokens["attention_mask"]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "adapted.pt2")
        print(gw.ship(Adapted(name).train(), batch(texts[:2]), path))
        # From here on, neither transformers nor the classes above are needed.
        model = gw.load(path)

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for step in range(12):
        scores = model(*batch(texts))
        losses = [
            nn.functional.cross_entropy(*pair) for pair in zip(scores, torch.tensor([opinions, topics]), strict=True)
        ]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        print(f"step {step}: opinion loss {losses[0]:.3f}, topic loss {losses[1]:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
