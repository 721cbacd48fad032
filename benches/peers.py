"""What one would use instead of `pooled`: EASE in full, implicit's ALS, and the same model in PyTorch."""

import time

import numpy as np
import torch
from histories import Histories, K, ndcg
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits
from torch.nn import functional

FACTORS, NEGATIVES, BATCH = 128, 256, 2048
PENALTIES = (30, 150, 600)


class Matrix:
    """A row for each user, and a column for each item."""

    def __init__(self, histories: Histories) -> None:
        self.users = list(histories)
        self.items = sorted({item for items in histories.values() for item in items})
        column = {item: at for at, item in enumerate(self.items)}
        self.columns = np.array([column[item] for items in histories.values() for item in items])
        self.offsets = np.cumsum([0, *map(len, histories.values())])
        self.ones = csr_matrix((np.ones(len(self.columns), np.float32), self.columns.copy(), self.offsets))

    def named(self, lists: list[list[int]]) -> Histories:
        return {user: [self.items[at] for at in best] for user, best in zip(self.users, lists, strict=True)}


def ease(matrix: Matrix, penalty: float) -> Histories:
    gram = torch.tensor((matrix.ones.T @ matrix.ones).toarray()) + penalty * torch.eye(len(matrix.items))
    precision = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    # The diagonal scores only items that the user has seen.
    weights, lists = (-precision / precision.diag()).contiguous().numpy(), []
    for start in range(0, len(matrix.users), 1000):
        rows = matrix.ones[start : start + 1000]
        lists += torch.tensor(rows @ weights - 1e9 * rows.toarray()).topk(K).indices.tolist()
    return matrix.named(lists)


def tuned_ease(train: Histories) -> Histories:
    """Each user's last training item is the validation."""
    earlier = Matrix({user: items[:-1] for user, items in train.items()})
    validation = {user: items[-1] for user, items in train.items()}
    return ease(Matrix(train), max(PENALTIES, key=lambda penalty: ndcg(ease(earlier, penalty), validation)))


def als(matrix: Matrix, **settings: int) -> tuple[Histories, float]:
    """With the seconds that recommending for every user took."""
    # implicit has threads of its own, and asks for a BLAS without any.
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(random_state=0, **settings)
        model.fit(matrix.ones, show_progress=False)
        start = time.perf_counter()
        best, _ = model.recommend(np.arange(len(matrix.users)), matrix.ones, N=K)
        seconds = time.perf_counter() - start
    return matrix.named(best.tolist()), seconds


def pytorch_rate(matrix: Matrix, threads: int, seconds: float) -> float:
    """Positives a second for `pooled` at its default shape, without the sums of recent items and the masks."""
    torch.set_num_threads(threads)
    table = torch.nn.Parameter(0.1 * torch.randn(len(matrix.items), FACTORS))
    optimizer = torch.optim.SparseAdam([table], lr=0.01)
    histories = torch.tensor(matrix.columns).split(np.diff(matrix.offsets).tolist())
    chances = torch.tensor(np.bincount(matrix.columns) ** 0.5)
    users_a_step, trained, start = round(BATCH * len(histories) / len(matrix.columns)), 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        chosen = [histories[user] for user in torch.randint(len(histories), (users_a_step,)).tolist()]
        owners = torch.repeat_interleave(torch.tensor([len(items) for items in chosen]))
        keys = torch.cat([*chosen, chances.multinomial(NEGATIVES, replacement=True)])
        rows = functional.embedding(keys, table, sparse=True)
        own, units = rows[:-NEGATIVES], functional.normalize(rows)
        queries = (
            functional.normalize(own.new_zeros(len(chosen), FACTORS).index_add(0, owners, own)[owners] - own) / 0.15
        )
        targets = torch.linalg.vecdot(queries, units[:-NEGATIVES])
        loss = torch.logaddexp(targets, (queries @ units[-NEGATIVES:].T).logsumexp(1)) - targets
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
        trained += len(own)
    return trained / (time.perf_counter() - start)
