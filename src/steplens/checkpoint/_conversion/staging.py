"""A draft that workers make in an object store, because they may have no disk in common."""

from collections.abc import Iterable, Sequence

from steplens.checkpoint._conversion.draft import Draft
from steplens.checkpoint._model import Tensor
from steplens.checkpoint._sweep import Batch, Lane, Slab, share_of_batch
from steplens.core.notes import Notes
from steplens.core.progress import Progress
from steplens.fs import stores
from steplens.fs.objects import Stage
from steplens.fs.url import Url


def lanes_by_file(
    targets: Sequence[Tensor], elements: Iterable[int], files: Iterable[str]
) -> dict[str, Lane]:
    """An object is written whole, so one worker makes all of it."""
    groups: dict[str, list[list[Slab]]] = {name: [] for name in files}
    filled = dict.fromkeys(groups, float("inf"))
    for index, (target, most) in enumerate(zip(targets, elements, strict=True)):
        for piece in target.pieces:
            for box in piece.box.slabs(most):
                name, share = piece.span.file, share_of_batch(box, most)
                if filled[name] + share > 1:
                    groups[name].append([])
                    filled[name] = 0
                groups[name][-1].append(Slab(index, box))
                filled[name] += share
    lanes, count = {}, 0
    for name, own in groups.items():
        lanes[name] = [Batch(count + number, slabs) for number, slabs in enumerate(own)]
        count += len(own)
    return lanes


class StagedDraft(Draft):
    """Made where it is staged in the store. Only the journal is on this machine."""

    @property
    def location(self) -> Url:
        assert self._stage
        return self._stage.url

    def begin(self, is_resumed: bool, notes: Notes) -> None:
        if not is_resumed:
            self.discard()
            self.journal.restart(self._fingerprint)
        # While this is there, the journal is kept.
        self.folder.mkdir(exist_ok=True)

    def has(self, name: str) -> bool:
        found = stores.stat(self.location / name)
        return bool(found and found.size == self.sizes[name])

    def _fill_stage(self, stage: Stage, progress: Progress) -> None:
        """The workers have done so."""
