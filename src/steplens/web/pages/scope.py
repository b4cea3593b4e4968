"""The run that a page is about, and its analyses as tables."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Group
from rich.text import Text

from steplens.api.declaration import Answer
from steplens.store.dataset import Dataset
from steplens.views.table import TableView
from steplens.web.answers import Answers
from steplens.web.pages.blocks import FEW_ROWS, MAX_ROWS, Block, Linker, csv_link, table_of


@dataclass(frozen=True)
class Scope:
    """One run, narrowed as asked."""

    answers: Answers
    run: str
    rank: str | None = None
    steps: str | None = None

    @property
    def dataset(self) -> Dataset:
        return self.answers.dataset.select(self.rank, self.steps)

    def answer(self, name: str, **own: object) -> Answer:
        return self.answers.get(name, self.rank, self.steps, **own)

    def csv(self, name: str, **own: object) -> str:
        return csv_link(name, run=self.run, rank=self.rank, steps=self.steps, **own)

    def shown(
        self, title: str, name: str, link: Linker | None = None, **own: object
    ) -> list[Block]:
        """An analysis as the terminal shows it, but with all its rows."""
        view = self.answer(name, **own).view(MAX_ROWS)
        return list(_tables(view, title, link, self.csv(name, **own)))

    def grouped(self, title: str, whole: str, name: str, link: Linker | None = None) -> list[Block]:
        """As `shown`. If it has many rows, those alike come first together, and then each."""
        view, csv = self.answer(name).view, self.csv(name)
        few, every = (list(_tables(view(top), title, link, csv)) for top in (FEW_ROWS, MAX_ROWS))
        if not few or "marked" not in few[0]:
            return every
        return [few[0], every[0] | {"title": whole, "lines": [], "folded": True}]


def _tables(view: object, title: str, link: Linker | None, csv: str) -> Iterator[Block]:
    parts = view.renderables if isinstance(view, Group) else [view]
    lines = [part.plain for part in parts if isinstance(part, Text) and part.plain]
    for part in parts:
        if isinstance(part, TableView) and part.rows:
            block = table_of(title, part, link)
            yield block | {"csv": csv, "lines": lines + block["lines"]}
