"""Embeddings for your own PyTorch model, which live on sparsemill's servers under any 64-bit keys."""

import math
import os
import weakref
from types import SimpleNamespace
from typing import Any, Literal

try:
    import torch
except ModuleNotFoundError as missing:
    raise ImportError("sparsemill.torch needs PyTorch; install it with `pip install torch`") from missing

from . import _native
from ._cluster import Connection
from ._errors import InputError, RunError
from ._inputs import whole_number

__all__ = ["EmbeddingBag"]


class EmbeddingBag(torch.nn.Module):
    """As `torch.nn.EmbeddingBag`, but a key gets its row when it is first trained on.

    The backward pass updates the rows, with the table's own optimizer, so the module has no parameters. In `eval()` it
    creates and changes no rows, and a key with no row counts as zeros. Its `state_dict` has the whole table.

    Args:
        cluster: From `sparsemill.Cluster` or `sparsemill.connect`.
        name: The table's. Modules with the same name share their rows, as far as their caches let them.
        embedding_dim: The width of a row.
        optimizer: As in `torch.optim`, where "adam" is `SparseAdam`. "rowwise_adagrad" keeps one sum for a row.
        lr: The learning rate. You may change the attribute `lr` at any time.
        mode: How the rows of a bag are pooled.
        padding_idx: A key that is left out of every bag.
        cache: The size of a cache of rows in this process, such as "1GiB". With none, each step goes to the servers.
        bound: With a cache, how many of all the processes' updates to a row its copy may lack.
        init_std: New rows are normal with this deviation. They depend only on `seed`, the name and the key.
        world_size: How many processes train the table. Gradients are divided by it, as DistributedDataParallel divides
            the others. By default it is that of `torch.distributed`, or 1.
    """

    def __init__(
        self,
        cluster: Connection,
        name: str,
        embedding_dim: int,
        *,
        optimizer: Literal["sgd", "momentum", "adagrad", "rowwise_adagrad", "adam"] = "adagrad",
        lr: float = 0.01,
        mode: Literal["sum", "mean"] = "mean",
        padding_idx: int | None = None,
        cache: str | None = None,
        bound: int = 100,
        init_std: float = 0.01,
        seed: int = 0,
        eps: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        momentum: float = 0.9,
        world_size: int | None = None,
    ) -> None:
        super().__init__()
        if cluster._servers is None:
            raise InputError("the cluster is closed")
        if mode not in ("sum", "mean"):
            raise InputError(f'mode is {mode!r}, but it must be "sum" or "mean"')
        if not isinstance(cache, str | None):
            raise InputError(f'cache is {cache!r}, but it must be a size such as "1GiB", or None')
        if world_size is None:
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            world_size = torch.distributed.get_world_size() if is_distributed else 1
        self.name, self.optimizer, self.lr, self.mode, self.steps = name, optimizer, checked_rate(lr), mode, 0
        self.embedding_dim = whole_number(embedding_dim, "embedding_dim", 1, 65_536)
        options = SimpleNamespace(
            name=name,
            width=self.embedding_dim,
            optimizer=optimizer,
            eps=eps,
            betas=list(betas),
            momentum=momentum,
            init_std=init_std,
            seed=whole_number(seed, "seed", 0, 2**64 - 1),
            cache=cache,
            bound=whole_number(bound, "bound", 0, 2**32 - 1),
            writers=whole_number(world_size, "world_size", 1, 4096),
        )
        self.padding_idx, self._cluster, self._pid = padding_idx, cluster, os.getpid()
        # By autograd's number for each backward pass that is under way.
        self._updates = weakref.WeakValueDictionary[int, Update]()
        self._own_table = _native.Table(cluster._servers, options)
        cluster._close_with(self, self._own_table.close)

    @property
    def _table(self) -> _native.Table:
        if os.getpid() != self._pid:
            raise RunError("an EmbeddingBag cannot be used after a fork; make one in each process")
        return self._own_table

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Gives a row for each bag, on the device of `input`.

        `input` has the keys: either a row of them for each bag, or all in one list with `offsets` where each bag
        starts. `per_sample_weights` has the same shape.
        """
        if input.dim() != (2 if offsets is None else 1) or (offsets is not None and offsets.dim() != 1):
            raise InputError("give either keys of two dimensions, or keys and offsets of one")
        if per_sample_weights is not None and per_sample_weights.shape != input.shape:
            raise InputError("per_sample_weights must have the shape of the keys")
        offsets = torch.arange(len(input)) * input.shape[1] if offsets is None else offsets
        if self.padding_idx is not None:
            is_kept = input != self.padding_idx
            kept_before = torch.nn.functional.pad(is_kept.flatten().cumsum(0), (1, 0))
            input, offsets = input[is_kept], kept_before[offsets]
            per_sample_weights = None if per_sample_weights is None else per_sample_weights[is_kept]
        # Autograd calls a backward pass only if some input needs a gradient.
        anchor = torch.empty(0, requires_grad=self.training)
        return Pool.apply(anchor, per_sample_weights, self, input, offsets)

    def prefetch(self, input: torch.Tensor) -> None:
        """Starts to fetch the rows of a coming `forward`, which will have these keys. It changes no result."""
        if self.training:
            self._table.prefetch(key_buffer(input if self.padding_idx is None else input[input != self.padding_idx]))

    def flush(self) -> None:
        """Returns once the servers have every update from this module."""
        self._table.flush()

    def num_rows(self) -> int:
        """How many keys have rows."""
        return self._table.count_rows()

    def assign(self, keys: torch.Tensor, weights: torch.Tensor) -> None:
        """Gives these keys these rows, with fresh optimizer state."""
        if weights.shape != (keys.numel(), self.embedding_dim):
            raise InputError(f"weights must have a row of {self.embedding_dim} for each of the {keys.numel()} keys")
        rows = torch.nn.functional.pad(weights, (0, self._table.stride - self.embedding_dim))
        self._table.assign(key_buffer(keys), float_buffer(rows))

    def get_extra_state(self) -> dict[str, Any]:
        keys = tensor_of(self._table.keys(), torch.int64)
        rows = tensor_of(self._table.read_rows(key_buffer(keys))).view(-1, self._table.stride)
        weights, state = rows[:, : self.embedding_dim], rows[:, self.embedding_dim :]
        return {"keys": keys, "weights": weights, "state": state, "optimizer": self.optimizer, "steps": self.steps}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        keys, weights = state["keys"].cpu(), state["weights"]
        if weights.shape != (len(keys), self.embedding_dim) or state["optimizer"] != self.optimizer:
            saved = f"rows of {weights.shape[-1]} under {state['optimizer']}"
            raise InputError(f"the state has {saved}, but the table has {self.embedding_dim} under {self.optimizer}")
        present = tensor_of(self._table.keys(), torch.int64)
        self._table.assign(key_buffer(keys), float_buffer(torch.cat([weights, state["state"]], 1)))
        # A row cannot be removed, but one of zeros reads in `eval()` as if it had been.
        later = present[~torch.isin(present, keys)]
        self.assign(later, torch.zeros(len(later), self.embedding_dim))
        self.steps = state["steps"]

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.embedding_dim}, optimizer={self.optimizer!r}, lr={self.lr}, mode={self.mode!r}"

    def __getstate__(self) -> None:
        raise InputError("an EmbeddingBag cannot be copied or pickled; save its state_dict(), or pass on its cluster")


class Update:
    """All of a module's gradients in one backward pass, which make one step of its optimizer when that ends."""

    def __init__(self, bag: EmbeddingBag) -> None:
        self.bag, self.passes = bag, list[tuple[_native.Pooled, Any]]()

    def apply(self) -> None:
        self.bag._table.update(self.passes, self.bag.steps + 1, checked_rate(self.bag.lr))
        self.bag.steps += 1


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        weights: torch.Tensor | None,
        bag: EmbeddingBag,
        keys: torch.Tensor,
        offsets: torch.Tensor,
    ) -> torch.Tensor:
        batch = SimpleNamespace(
            keys=key_buffer(keys),
            offsets=integer_buffer(offsets, "offsets"),
            weights=None if weights is None else float_buffer(weights),
            averages=bag.mode == "mean",
            creates=bag.training,
            keeps_rows=ctx.needs_input_grad[1],
        )
        pooled, ctx.pooled = bag._table.forward(batch)
        ctx.bag, ctx.updates, ctx.weights = bag, bag.training, None if weights is None else weights.detach()
        # A view that is made in here could not be changed in place later, and `detach` gives none.
        return tensor_of(pooled).view(-1, bag.embedding_dim).detach().to(keys.device)

    @staticmethod
    def backward(ctx: Any, gradients: torch.Tensor) -> tuple[None, torch.Tensor | None, None, None, None]:
        bag, buffer = ctx.bag, float_buffer(gradients)
        if ctx.updates:
            update = bag._updates.setdefault(torch._C._current_graph_task_id(), Update(bag))
            if not update.passes:
                torch.autograd.Variable._execution_engine.queue_callback(update.apply)
            # Autograd may add to this gradient's memory later in the pass.
            update.passes.append((ctx.pooled, buffer.copy()))
        found = bag._table.weight_gradients(ctx.pooled, buffer)
        return None, None if found is None else tensor_of(found).view_as(ctx.weights).to(ctx.weights), None, None, None


def checked_rate(lr: float) -> float:
    if not 0 <= lr < math.inf:
        raise InputError(f"lr is {lr!r}, but it must be a number, 0 or more")
    return lr


def integer_buffer(values: torch.Tensor, argument: str) -> Any:
    if values.dtype not in (torch.int64, torch.int32):
        raise InputError(f"{argument} must be a tensor of int64, and not of {values.dtype}")
    return values.to("cpu", torch.int64).contiguous().view(-1).numpy()


def key_buffer(keys: torch.Tensor) -> Any:
    return integer_buffer(keys, "the keys").view("uint64")


def float_buffer(values: torch.Tensor) -> Any:
    return values.detach().to("cpu", torch.float32).contiguous().view(-1).numpy()


def tensor_of(buffer: bytearray, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=dtype) if buffer else torch.empty(0, dtype=dtype)
