"""Trains a PyTorch model whose embeddings live on sparsemill's servers, on synthetic data.

pip install ".[torch]"
python examples/pytorch_embeddings.py                                  # starts two servers itself
python examples/pytorch_embeddings.py 127.0.0.1:7001 127.0.0.1:7002    # or uses yours, with SPARSEMILL_TOKEN
"""

import sys

import torch

import sparsemill


def train(cluster: sparsemill.Connection) -> None:
    torch.manual_seed(0)
    # Each word has a key from anywhere in a huge range, and a label that only its row can learn.
    words, labels = torch.randint(2**62, (1000, 1)), torch.randint(2, (1000, 1)).float()
    model = torch.nn.Sequential(
        sparsemill.torch.EmbeddingBag(cluster, "words", 8, optimizer="adam", lr=0.05, cache="64MiB"),
        torch.nn.Linear(8, 1),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(101):
        batch = torch.randint(len(words), (256,))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(words[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()  # This updates the words' rows.
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    with sparsemill.connect(sys.argv[1:]) if sys.argv[1:] else sparsemill.Cluster(servers=2) as cluster:
        train(cluster)
