"""A trainable head on a frozen sentence encoder. Needs `pip install transformers`.

The backbone runs once over the rows, and the head is then a convex problem.
"""

import itertools

from torch import nn
from transformers import AutoModel, AutoTokenizer

import torch_erm as erm
from torch_erm import losses, penalties

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = {
    "animal": [
        "dog",
        "horse",
        "salmon",
        "eagle",
        "tiger",
        "rabbit",
        "whale",
        "spider",
        "goat",
        "parrot",
    ],
    "tool": [
        "hammer",
        "saw",
        "drill",
        "wrench",
        "chisel",
        "spade",
        "ladder",
        "axe",
        "pliers",
        "screwdriver",
    ],
    "food": [
        "bread",
        "soup",
        "cheese",
        "apple",
        "pasta",
        "cake",
        "salad",
        "rice",
        "pizza",
        "porridge",
    ],
}
FRAMES = ["I saw a picture of the {}.", "What can you tell me about this {}?", "{} again!"]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = AutoModel.from_pretrained(NAME).requires_grad_(False)
        self.head = nn.Linear(self.backbone.config.hidden_size, len(TOPICS))

    def forward(self, input_ids, attention_mask, **others):
        hidden = self.backbone(input_ids, attention_mask, **others).last_hidden_state
        mask = attention_mask[..., None]
        return self.head((hidden * mask).sum(1) / mask.sum(1))


def sentences(some):
    rows = [
        (frame.format(word), topic)
        for topic, words in TOPICS.items()
        for frame, word in itertools.product(FRAMES, words[some])
    ]
    texts, topics = map(list, zip(*rows, strict=True))
    return tokenize(texts, padding=True, return_tensors="pt"), topics


tokenize = AutoTokenizer.from_pretrained(NAME)
result = erm.fit(
    Classifier(),
    losses.cross_entropy,
    sentences(slice(6)),
    test=sentences(slice(6, None)),
    penalty=penalties.L2(1e-2),
    metrics=[losses.zero_one],
)
print(result)
print(result.predict(tokenize(["A set of spanners", "A heron"], padding=True, return_tensors="pt")))
