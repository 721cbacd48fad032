import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import DEADLINE, PROGRAM, assert_close

import sparsemill
from sparsemill.torch import EmbeddingBag

ROWS, WIDTH = 200, 5
KEYS = torch.tensor([-(2**63), 2**63 - 1, -1, 0, *(random.Random(it).getrandbits(64) - 2**63 for it in range(196))])
# With none, with one that evicts all the time, and with one that holds the table.
CACHES = [None, "2KiB", "1MiB"]


@pytest.fixture
def cluster():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with sparsemill.Cluster(servers=2) as cluster:
        yield cluster


def rows_of(bag):
    state = bag.state_dict()["_extra_state"]
    places = {key: at for at, key in enumerate(state["keys"].tolist())}
    return state["weights"][[places[key] for key in KEYS.tolist()]]


def twins(cluster, mode="sum", **options):
    ours = EmbeddingBag(cluster, "table", WIDTH, mode=mode, **options)
    theirs = torch.nn.EmbeddingBag(ROWS, WIDTH, mode=mode, sparse=True)
    ours.assign(KEYS, theirs.weight)
    return ours, theirs


def batch():
    """It has repeated keys and empty bags."""
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), torch.randint(41, (15,)).sort().values])
    return (ROWS * torch.rand(40) ** 3).long(), offsets


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("optimizer", "mode", "weighted"), [("sgd", "sum", True), ("sgd", "mean", False), ("adagrad", "sum", False)]
)
def test_it_follows_pytorch(cluster, cache, optimizer, mode, weighted):
    ours, theirs = twins(cluster, mode, optimizer=optimizer, lr=0.05, cache=cache, bound=7)
    step = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad}[optimizer](theirs.parameters(), lr=0.05)
    batches = [batch() for _ in range(151)]
    for at, (rows, offsets) in enumerate(batches[:-1]):
        weights = [torch.full((40,), 0.5).add(rows / ROWS).requires_grad_() if weighted else None for _ in range(2)]
        if at % 50 > 30:
            ours.prefetch(KEYS[batches[at + 1][0]])
        outputs = [ours(KEYS[rows], offsets, weights[0]), theirs(rows, offsets, weights[1])]
        if 10 < at % 50 < 30:
            ours.prefetch(KEYS[batches[at + 1][0]])
        assert_close(*(it.detach() for it in outputs), 1e-5)
        step.zero_grad()
        sum(it.add_(1).sin().sum() for it in outputs).backward()
        step.step()
        if weighted:
            assert_close(weights[0].grad, weights[1].grad, 1e-4)
    assert_close(rows_of(ours), theirs.weight.detach(), 1e-5)


@pytest.mark.parametrize("cache", CACHES)
def test_two_calls_with_padding_make_one_step(cluster, cache):
    ours, theirs = twins(cluster, "mean", optimizer="adam", lr=0.05, cache=cache, padding_idx=-1)
    theirs.padding_idx, step = KEYS.tolist().index(-1), torch.optim.SparseAdam(theirs.parameters(), lr=0.05)
    for _ in range(20):
        liked, others = torch.randint(30, (2, 16, 3))
        step.zero_grad()
        (ours(KEYS[liked]) - ours(KEYS[others]).square()).sin().sum().backward()
        (theirs(liked) - theirs(others).square()).sin().sum().backward()
        step.step()
    assert ours.steps == 20
    assert_close(rows_of(ours), theirs.weight.detach(), 1e-4)


@pytest.mark.parametrize("cache", CACHES)
def test_lookups_prefetches_and_backward_passes_may_come_in_any_order(cluster, cache):
    ours, _ = twins(cluster, optimizer="sgd", lr=0.5, cache=cache, bound=3)
    table, choose, pending, announced = rows_of(ours).clone(), random.Random(0), [], []
    for _ in range(1500):
        action = choose.choices(["forward", "backward", "prefetch", "forget", "eval", "flush"], [8, 8, 4, 1, 1, 1])[0]
        rows = (ROWS * torch.rand(choose.randrange(1, 12), 1) ** 2).long()
        if action == "prefetch":
            announced.append(rows)
            ours.prefetch(KEYS[rows])
        elif action in ("forward", "eval"):
            rows = announced.pop(choose.choice([0, 0, -1])) if announced and choose.random() < 0.7 else rows
            output = ours.train(action == "forward")(KEYS[rows])
            assert_close(output.detach(), table[rows[:, 0]], 1e-4)
            pending += [(rows, output)] * ours.training
            ours.train()
        elif action == "flush":
            ours.flush()
        elif pending:
            rows, output = pending.pop(choose.choice([0, -1, -1]))
            if action == "backward":
                output.backward(gradient := torch.randn_like(output))
                table.index_add_(0, rows[:, 0], -0.5 * gradient)
    ours.flush()
    assert_close(rows_of(EmbeddingBag(cluster, "table", WIDTH, optimizer="sgd")), table, 1e-4)


@pytest.mark.parametrize("cache", [None, "1MiB"])
def test_eval_creates_and_changes_no_rows(cluster, cache):
    bag = EmbeddingBag(cluster, "table", WIDTH, cache=cache)
    bag(KEYS[:3, None]).sum().backward()
    found = bag.eval()(KEYS[:6, None])
    assert found[:3].ne(0).all() and found[3:].eq(0).all() and not found.requires_grad and bag.num_rows() == 3
    assert bag.train()(KEYS[:0].view(0, 2)).shape == (0, WIDTH) and not list(bag.parameters())


@pytest.mark.parametrize("cache", [None, "1MiB"])
def test_a_state_dict_restores_onto_other_servers_and_onto_later_rows(cluster, cache):
    def train(bag, batches):
        for rows, offsets in batches:
            bag(KEYS[rows], offsets).sin().add(1).square().sum().backward()
        return bag(KEYS[:, None]).detach()

    first, batches = EmbeddingBag(cluster, "table", WIDTH, optimizer="adam", cache=cache), [batch() for _ in range(9)]
    first(KEYS[:, None]).sum().backward()
    torch.save(first.state_dict(), "saved")
    expected, later = train(first, batches), torch.tensor([[12345]])
    first(later).sum().backward()
    with sparsemill.Cluster(servers=3) as other:
        for bag in (first, EmbeddingBag(other, "table", WIDTH, optimizer="adam", cache=cache)):
            bag.load_state_dict(torch.load("saved"))
            assert bag.eval()(later).eq(0).all()
            assert_close(train(bag.train(), batches), expected, 1e-6)
        with pytest.raises(sparsemill.InputError, match="under adam"):
            EmbeddingBag(other, "plain", WIDTH, optimizer="sgd").load_state_dict(torch.load("saved"))


def test_a_folder_keeps_the_tables_with_what_the_cache_held_back():
    with sparsemill.Cluster(servers=2, dir="tables") as cluster:
        bag = EmbeddingBag(cluster, "table", WIDTH, cache="1MiB")
        bag(KEYS[:, None]).sum().backward()
        expected = bag(KEYS[:, None]).detach()
    with pytest.raises(sparsemill.InputError, match="closed"):
        bag(KEYS[:, None])
    with pytest.raises(sparsemill.InputError, match="2 servers"):
        sparsemill.Cluster(servers=3, dir="tables")
    with sparsemill.Cluster(servers=2, dir="tables") as cluster:
        assert_close(EmbeddingBag(cluster, "table", WIDTH).eval()(KEYS[:, None]), expected, 1e-7)


def test_bad_arguments_change_nothing(cluster):
    bag = EmbeddingBag(cluster, "table", WIDTH, optimizer="sgd")
    before = bag(KEYS[:, None]).detach()
    for call, named in [
        (lambda: bag(KEYS), "offsets"),
        (lambda: bag(KEYS, torch.tensor([1, 2])), "start at 0"),
        (lambda: bag(KEYS, torch.tensor([0, 201])), "within"),
        (lambda: bag(KEYS[:, None].float()), "int64"),
        (lambda: bag(KEYS[:, None]).mul(torch.nan).sum().backward(), "NaN"),
        (lambda: EmbeddingBag(cluster, "other", 4, optimizer="lion"), "adagrad"),
        (lambda: EmbeddingBag(cluster, "other", 4, cache="much"), "1GiB"),
        (lambda: EmbeddingBag(cluster, "table", 4), "the width 5"),
        (lambda: sparsemill.connect(cluster.addresses, token="wrong"), "token"),
    ]:
        with pytest.raises(sparsemill.InputError, match=named):
            call()
    assert bag(KEYS[:, None]).equal(before)


def test_the_example_trains_on_servers_of_ones_own_whose_loss_is_an_error(monkeypatch):
    monkeypatch.setenv("SPARSEMILL_TOKEN", "secret")
    example = Path(__file__).parents[2] / "examples/pytorch_embeddings.py"
    with subprocess.Popen([PROGRAM, "serve"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            printed = subprocess.check_output([sys.executable, example, address], text=True, timeout=DEADLINE)
            losses = [float(line.split()[-1]) for line in printed.splitlines()]
            assert losses[0] > 0.6 and losses[-1] < 0.1
            bag = EmbeddingBag(sparsemill.connect(address, timeout=2), "words", 8, optimizer="adam")
            assert bag.num_rows() == 1000
        finally:
            server.kill()
    with pytest.raises(sparsemill.RunError, match=address):
        bag(KEYS[:, None])


def rank_of_two(rank, cluster, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    for cache in (None, "1MiB"):
        torch.manual_seed(0)
        theirs = torch.nn.Sequential(torch.nn.EmbeddingBag(ROWS, WIDTH), torch.nn.Linear(WIDTH, 1))
        bag = EmbeddingBag(cluster, f"table {cache}", WIDTH, optimizer="sgd", lr=0.5, cache=cache)
        ours = torch.nn.Sequential(bag, torch.nn.Linear(WIDTH, 1))
        bag.assign(KEYS, theirs[0].weight)
        ours[1].load_state_dict(theirs[1].state_dict())
        models = [torch.nn.parallel.DistributedDataParallel(it) for it in (ours, theirs)]
        step = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], lr=0.5)
        torch.manual_seed(rank)
        for _ in range(20):
            rows = torch.randint(ROWS, (32, 3))
            outputs = [models[0](KEYS[rows]), models[1](rows)]
            # The ranks update the rows as they come, so only with barriers is the result PyTorch's.
            torch.distributed.barrier()
            step.zero_grad()
            for output in outputs:
                output.sub(1).square().mean().backward()
            step.step()
            bag.flush()
            torch.distributed.barrier()
        assert_close(rows_of(bag), theirs[0].weight.detach(), 1e-5)
        assert_close(ours[1].weight.detach(), theirs[1].weight.detach(), 1e-5)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_it_follows_pytorch_beside_distributed_data_parallel(cluster, tmp_path):
    torch.multiprocessing.spawn(rank_of_two, (cluster, tmp_path), nprocs=2)
