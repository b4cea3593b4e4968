"""What a conversion cannot simply reshard: the state of single ranks, and files beside the data."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from steplens.checkpoint._errors import CheckpointError
from steplens.checkpoint._rank_state import is_rank_bound, rank_family
from steplens.checkpoint._source import COMPANION_ENDINGS, Source
from steplens.core.errors import one_of
from steplens.core.notes import Notes, listed
from steplens.core.units import plural

_MAX_LISTED = 16
_CONFIG = "config.json"
# Its arguments and iteration, without which it cannot load the DCP files beside it.
_OF_MEGATRON = "common.pt"


def settle_rank_state(
    source: Source, names: Sequence[str], ranks: int, choice: str | None, notes: Notes
) -> list[str]:
    """The names that go on. If the number of ranks changes, the user must choose."""
    entries = source.catalogue.entries
    bound = [name for name in names if name in entries and is_rank_bound(entries[name])]
    if choice is not None and one_of(choice, ("keep", "drop")) == "drop":
        told = f"left out the state of single ranks, so do not ask to load it: {listed(bound)}"
        notes.inform("rank_state", told, len(bound))
        dropped = set(bound)
        return [name for name in names if name not in dropped]
    members = Counter(family[0] for name in bound if (family := rank_family(name)))

    def ranks_of(name: str) -> int:
        family = rank_family(name)
        return members[family[0]] if family else source.catalogue.ranks

    # With the same number of ranks as before, nothing gets worse.
    is_same = ranks == source.catalogue.ranks
    stuck = [name for name in bound if not is_same and ranks != ranks_of(name)]
    if stuck and choice is None:
        families = dict.fromkeys((rank_family(name) or [name])[0] for name in stuck)
        shown = listed(stuck if len(stuck) <= _MAX_LISTED else families, _MAX_LISTED)
        raise CheckpointError(
            f"state for {plural(ranks_of(stuck[0]), 'rank')} cannot move to {ranks}: "
            f"{shown}; pass --rank-state keep to copy it unchanged, or drop"
        )
    message = (
        f"state of single ranks is copied as it is, not made anew for {ranks}: {listed(stuck)}"
    )
    notes.warn("rank_state", message, len(stuck))
    return list(names)


def companions(source: Source, written: set[str], is_one_file: bool, notes: Notes) -> list[str]:
    """The files that are copied along."""
    others = source.other_files()
    taken = {name.partition("/")[0] for name in written}
    copied = [
        name
        for name in others
        if (name.endswith(COMPANION_ENDINGS) or (name == _OF_MEGATRON and ".metadata" in taken))
        and not (is_one_file or name in taken or name.endswith(".index.json"))
        and source.folder.stat(name)
    ]
    left = [name for name in others if name not in copied]
    notes.inform("companions", f"also copies {listed(copied)}", len(copied))
    notes.inform("not_copied", f"does not copy {listed(left)}", len(left))
    return copied


def note_stated_dtype(
    source: Source, copied: Collection[str], cast_to: Collection[str], notes: Notes
) -> None:
    """Transformers loads weights in the dtype that their configuration states."""
    if cast_to and _CONFIG in copied:
        text = source.folder.read(_CONFIG).decode(errors="replace")
        stated = set(re.findall(r'"(?:torch_)?dtype"\s*:\s*"(\w+)"', text))
        if stale := sorted(stated.difference(cast_to)):
            notes.warn(
                "config_dtype",
                f"{_CONFIG} is copied unchanged and still says {listed(stale)}, which transformers "
                f"would cast back to; set its dtype to {' or '.join(sorted(cast_to))}",
            )
