"""Changes an input slightly, keeping the structure intact that a reader checks first."""

import random
from collections.abc import Callable, Sequence

from fuzz.mutation import containers, databases, messages, pickles, texts
from fuzz.mutation.values import RandomValues

# The first that takes an input changes it. Each gives None for what is not its format.
_STRUCTURES = (
    containers.mutate_compressed,
    containers.mutate_zip,
    containers.mutate_tar,
    containers.safetensors,
    containers.slot,
    databases.sqlite,
    databases.parquet,
    messages.sorted_table,
    pickles.opcodes,
    texts.json_values,
    texts.json_lines,
    texts.tokens,
    messages.protobuf,
)


class Mutator(RandomValues):
    def __init__(
        self, seed: int, words: Sequence[str], guided: Callable[[bytes], bytes] | None = None
    ) -> None:
        """`guided` changes bytes with libFuzzer's knowledge of what the code compared."""
        super().__init__(random.Random(seed), words)
        self._guided = guided

    def mutate(self, data: bytes) -> bytes:
        if (changed := containers.folder(data, self)) is not None:
            return changed
        if self.rng.random() < 0.85:
            for structure in _STRUCTURES:
                if (changed := structure(data, self)) is not None:
                    return changed
        if self._guided and self.rng.random() < 0.5:
            return self._guided(data)
        return self.corrupt(data)
