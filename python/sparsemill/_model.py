"""A saved model, and its answers."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from . import _native, _process
from ._errors import InputError
from ._inputs import Data, Ids, Location, Settings, id_list, temporary_frames, whole_number

if TYPE_CHECKING:
    import pyarrow as pa


def load(path: Location) -> Model:
    """Loads the model of a run folder, or a model folder."""
    return Model(path)


class Model:
    """A trained model in memory. Threads may share it, and its methods release the GIL.

    Answers are Arrow tables, which `.to_pandas()` and `polars.from_arrow` convert. Ids may be given as strings or as
    integers, and come back as strings.
    """

    def __init__(self, path: Location) -> None:
        self.path = Path(path).absolute()
        self._model = _native.Model(self.path)

    @property
    def kind(self) -> str:
        """Its `model.kind`."""
        return self._model.kind

    def recommend(
        self,
        users: Ids | None = None,
        k: int = 10,
        *,
        history: Ids | None = None,
        allow: Ids | None = None,
        exclude: Ids = (),
        include_seen: bool = False,
    ) -> pa.Table:
        """Gives each user's best items, with the columns user, rank, item and score, and title if the data had any.

        Args:
            users: By default, all that the model knows. One whom it does not know gets popular items, with no scores.
            k: How many items each gets.
            history: Instead of `users`, a visitor's items, oldest first. There is then no column user.
            allow: The only items to choose from.
            exclude: Items to leave out.
            include_seen: Whether to keep the items that a user has had, but for those that they disliked.
        """
        offer = offer_of(k, allow, exclude, include_seen)
        if history is None:
            return table_of(self._model.recommend(None if users is None else id_list(users, "users"), offer))
        if users is not None:
            raise InputError("give either users or a visitor's history, and not both")
        return table_of(self._model.recommend_for_visitor(id_list(history, "history"), offer))

    def similar(
        self, items: Ids | None = None, k: int = 10, *, allow: Ids | None = None, exclude: Ids = ()
    ) -> pa.Table:
        """Gives the items that are most like each of `items`, or of all: similar_to, rank, item and score."""
        ids = None if items is None else id_list(items, "items")
        return table_of(self._model.similar(ids, offer_of(k, allow, exclude, False)))

    def predict(self, data: Data | None = None, settings: Settings | None = None) -> pa.Table:
        """From a click model, gives a column probability, with a row for each row of `data`.

        From a graph model, gives node and label for every node of the graph, which is by default the model's own.
        `settings` say how to read a file, or name another graph's `data.edges` and `data.nodes`.
        """
        with temporary_frames() as frames:
            source = None if data is None else frames.source(data)
            return table_of(self._model.predict(source, frames.assignments(settings)))

    def evaluate(self, data: Data | None = None, settings: Settings | None = None) -> dict[str, Any]:
        """Gives the figures of `sparsemill eval --json` for the model that is now in its folder.

        They are those of its own test split, or of the rows of `data` that it has not seen.
        """
        with temporary_frames() as frames:
            flags = frames.flags(data, settings)
            figures: dict[str, Any] = json.loads(_process.run(["eval", str(self.path), "--json", *flags], False))
        return figures

    def embeddings(self, of: Literal["items", "users"] | None = None) -> pa.Table:
        """Gives the table of `sparsemill export --format parquet`: id and vector, and for most items a bias.

        A recommender gives its items' vectors, unless `of` is "users". A graph model gives its nodes'. A click model
        has the column key instead of id.
        """
        if of not in (None, "items", "users"):
            raise InputError(f'of is {of!r}, but it must be "items" or "users"')
        return table_of(self._model.vectors(None if of is None else of == "users"))

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[type[Model], tuple[Path]]:
        return Model, (self.path,)

    def __repr__(self) -> str:
        return f"<sparsemill.Model {self.kind} in {self.path}>"


def offer_of(k: int, allow: Ids | None, exclude: Ids, include_seen: bool) -> SimpleNamespace:
    return SimpleNamespace(
        k=whole_number(k, "k", 1, 2**32 - 1),
        allow=None if allow is None else id_list(allow, "allow"),
        exclude=id_list(() if exclude is None else exclude, "exclude"),
        include_seen=bool(include_seen),
    )


def table_of(answer: tuple[bytes, list[str]]) -> pa.Table:
    import pyarrow as pa

    stream, remarks = answer
    for remark in remarks:
        warnings.warn(remark, stacklevel=3)
    return pa.ipc.open_stream(stream).read_all()
