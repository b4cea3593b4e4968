"""Reads what each iteration of a serving engine ran, from its ranges, frames and kernels."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from operator import itemgetter
from re import Pattern

import numpy as np

from steplens.core.arrays import MISSING, NONE, Flags, Ints, group_sums, lower_median, take_or
from steplens.core.records import dataclass
from steplens.core.versions import Self
from steplens.readers.steps.generation import size_in
from steplens.readers.steps.loop import LoopActivity
from steplens.readers.steps.markers import drop_draft_passes, outermost
from steplens.store.schema import Kind
from steplens.taxonomy import serving as names
from steplens.taxonomy.serving import Batch

# Padding to a graph's size at most doubles a decode's tokens, and drafts multiply them.
_MAX_PADDING = 2
_MAX_SPECULATED_TOKENS = 16
# After a prompt, an iteration with this many times the usual work may be its next chunk.
_MIN_CHUNK_RATIO = 2


@dataclass(frozen=True)
class Iterations:
    """The columns of `Batch` for some iterations, in order of time. Unknown is `MISSING`."""

    start: Ints
    has_prefill: Flags
    has_decode: Flags
    tokens: Ints
    requests: Ints
    prefill_tokens: Ints
    prefill_requests: Ints

    @classmethod
    def of_phases(cls, start: Ints, has_prefill: Flags, has_decode: Flags) -> Self:
        return cls(start, has_prefill, has_decode, *np.full((4, len(start)), MISSING))

    def take(self, rows: Ints | Flags) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))


@dataclass(frozen=True)
class EngineReader:
    """The ways to read an engine's iterations. Each gives None if the capture lacks its names."""

    loop: LoopActivity

    def from_ranges(self) -> Iterator[Iterations | None]:
        """Yields the iterations of each series of ranges that counts requests."""
        events = self.loop.events
        for parse in names.BATCH_PARSERS:
            if not len(rows := events.with_name(self._ranges, parse)):
                continue
            rows = drop_draft_passes(events, outermost(events, rows)[0])
            codes, inverse = np.unique(events.name.codes[rows], return_inverse=True)
            batches = [parse(events.name.values[code]) or Batch(False, False) for code in codes]
            table = np.array([[MISSING if n is None else n for n in each] for each in batches])
            has_prefill, has_decode, *counts = table[inverse].T
            yield Iterations(events.start_ns[rows], has_prefill > 0, has_decode > 0, *counts)
        yield self._from_new_and_cached()
        yield self._from_tpu_ranges()

    @cached_property
    def speculates(self) -> bool:
        """Whether a draft model is at work."""
        return names.speculates(self.loop.events.name.values)

    @cached_property
    def _ranges(self) -> Ints:
        return self.loop.events.of_kind(Kind.STEP, Kind.ANNOTATION, Kind.SPAN)

    @cached_property
    def _frames(self) -> Ints:
        return self.loop.events.of_kind(Kind.PYTHON)

    def _two_counts(self, pattern: Pattern[str]) -> tuple[Ints, Ints, Ints] | None:
        """The start of each range that matches, and the two numbers in its name."""
        events = self.loop.events
        if not len(rows := events.with_name(self._ranges, pattern.match)):
            return None
        rows, start, _ = outermost(events, rows)

        def number(group: int) -> Ints:
            name = events.name.take(rows)
            return name.map(lambda text: int(pattern.findall(text)[0][group]), np.int64, 0)

        return start, number(0), number(1)

    def _from_new_and_cached(self) -> Iterations | None:
        found = self._two_counts(names.VLLM_NEW_AND_CACHED)
        return self._from_admissions(*found) if found else None

    def _from_tpu_ranges(self) -> Iterations | None:
        if not (found := self._two_counts(names.VLLM_TPU)):
            return None
        start, before, tokens = found
        requests = np.append(before[1:], before[-1] if tokens[-1] == before[-1] else MISSING)
        requests[tokens == 0] = 0
        requests[requests > tokens] = MISSING
        is_decode = (tokens == requests) & (before >= requests) & (tokens > 0)
        has_prefill = ~is_decode & (tokens > before)
        if self.speculates:
            has_prefill &= (requests > before) | (tokens > _MAX_SPECULATED_TOKENS * before)
            is_decode |= ~has_prefill & (requests > 0)
        has_decode = is_decode | (has_prefill & (before > 0) & (requests != 1))
        return Iterations(
            start, has_prefill, has_decode, tokens, requests, *np.full((2, len(start)), MISSING)
        )

    def _count_frames(self, pattern: Pattern[str], start: Ints) -> Ints:
        """The calls of a function before the first start, and from each start to the next."""
        events = self.loop.events
        times = events.start_ns[events.with_name(self._frames, pattern.match)]
        return np.bincount(np.searchsorted(start, times, side="right"), minlength=len(start) + 1)

    def from_vllm_frames(self, start: Ints) -> Iterations | None:
        """Counts requests by the calls that are made for each. `start` opens each iteration."""
        if not (is_seen := self._count_frames(names.VLLM_UPDATE_FRAME, start)[1:] > 0).any():
            return None
        new = self._count_frames(names.VLLM_ADD_FRAME, start)[1:]
        # The scheduler runs before the iteration starts, and may be in another process.
        scheduled = self._count_frames(names.VLLM_ALLOCATE_FRAME, start)[:-1]
        tried = self._count_frames(names.VLLM_LOOKUP_FRAME, start)[:-1]
        is_counted = (scheduled > 0) & (scheduled >= new) & (tried == new)
        cached = np.where(is_counted, scheduled - new, MISSING)
        if len(work := self.loop.work):
            kernels = work[self.loop.events.kind[work] == Kind.KERNEL]
            has_kernels = np.isin(np.arange(len(start)), self._iteration_of(start, kernels))
            cached[~has_kernels & (scheduled + new == 0)] = 0
            cached[(cached == MISSING) & self._runs_only_new(start, new, cached)] = 0
        # A request that was left out for a step is added again, but is not looked up.
        is_seen &= (scheduled == 0) | (tried >= new)
        return self._from_admissions(start, new, cached).take(is_seen)

    def _runs_only_new(self, start: Ints, new: Ints, cached: Ints) -> Flags:
        """Marks the prompts that had no earlier request beside them, with no scheduler in sight.

        No batch has more requests than tokens. The requests that join and leave carry that limit
        from a later iteration back to an earlier one.
        """
        tokens = self.stored_tokens(start)
        limit = np.where(cached != MISSING, new + cached, tokens)
        growth = np.cumsum(new - self._count_frames(names.VLLM_REMOVE_FRAME, start)[1:])
        at_first = np.where(limit != MISSING, limit - growth, np.inf)
        limit = np.minimum.accumulate(at_first[::-1])[::-1] + growth
        # With pipeline parallelism, requests that only decode also join at each iteration.
        return np.asarray((new > 0) & (limit == new) & (tokens > self._max_decode_tokens * new))

    @property
    def _max_decode_tokens(self) -> int:
        """The most tokens that a decode runs for each of its requests."""
        return _MAX_SPECULATED_TOKENS if self.speculates else _MAX_PADDING

    def _from_admissions(self, start: Ints, new: Ints, cached: Ints) -> Iterations:
        """From vLLM's counts of new and of earlier requests, which may be in a chunked prompt."""
        is_counted = cached != MISSING
        requests = np.where(is_counted, new + cached, MISSING)
        tokens = self.stored_tokens(start)
        is_measured = is_counted & (tokens != MISSING)
        is_chunk = is_measured & (new == 0) & (tokens > self._max_decode_tokens * cached)
        has_prefill = (new > 0) | is_chunk
        is_clear = is_measured | ~self._may_be_chunk(start, new > 0)
        has_decode = np.where(is_counted, cached > is_chunk, new == 0) & is_clear
        # With no count of the others, a prompt may or may not run beside decodes.
        later = np.append(np.where(new == 0, tokens, MISSING)[1:], MISSING)
        is_open = ~is_counted & (new > 0)
        has_decode |= is_open & (later > _MAX_PADDING * new)
        has_prefill &= ~is_open | has_decode
        prefill_requests = np.where(is_clear, new + is_chunk, MISSING)
        prefill_tokens = np.full(len(start), MISSING)
        if not self.speculates:
            tokens = np.where(is_counted & has_decode & ~has_prefill, cached, tokens)
            prefill_tokens[is_measured] = (tokens - requests + prefill_requests)[is_measured]
        return Iterations(
            start, has_prefill, has_decode, tokens, requests, prefill_tokens, prefill_requests
        )

    def _iteration_of(self, start: Ints, work: Ints) -> Ints:
        """The iteration in which each piece of device work was launched, or none."""
        events = self.loop.events
        origin = events.origin_of(work)
        if self.loop.has_launches:
            launched = take_or(events.start_ns, origin, MISSING)
        else:
            launched = events.start_ns[work]
        return np.searchsorted(start, launched, side="right") - 1

    def stored_tokens(self, start: Ints) -> Ints:
        """The tokens whose keys each iteration stores. A graph's are padded, so do not count."""
        events = self.loop.events
        kernels = events.with_name(self.loop.work, names.VLLM_CACHE_KERNEL.match)
        kernels = kernels[~events.is_replayed(kernels)]
        kernels = kernels[np.argsort(events.start_ns[kernels], kind="stable")]
        iteration, first = np.unique(self._iteration_of(start, kernels), return_index=True)
        grid = self.loop.args.grid.take(events.args[kernels[first]])
        tokens = np.full(len(start) + 1, MISSING)
        tokens[iteration] = grid.map(lambda text: size_in(text, itemgetter(0)), np.int64, MISSING)
        return tokens[:-1]

    def _may_be_chunk(self, start: Ints, has_new: Flags) -> Flags:
        """Marks the long iterations that follow a prompt, or the capture's start, with no break."""
        if has_new.all():
            return ~has_new
        iteration = self._iteration_of(start, self.loop.work) + 1
        work = self.loop.events.duration_ns[self.loop.work]
        work_ns = group_sums(iteration, work, len(start) + 1)[1:]
        is_long = ~has_new & (work_ns > _MIN_CHUNK_RATIO * lower_median(work_ns[~has_new]))
        last_short = np.maximum.accumulate(np.where(is_long, NONE, np.arange(len(start))))
        return np.asarray(is_long & take_or(has_new, last_short, True))

    def from_sglang_frames(self, start: Ints) -> Iterations:
        """Tells the phase by the function that runs the model. `start` opens each iteration."""

        def calls(pattern: Pattern[str]) -> Flags:
            return self._count_frames(pattern, start) > 0

        verifies = calls(names.SGLANG_VERIFY_FRAME)[1:]
        has_prefill = calls(names.SGLANG_PREFILL_FRAME)[1:] & ~verifies
        is_mixed = has_prefill & calls(names.SGLANG_MIX_FRAME)[:-1]
        has_decode = verifies | is_mixed | (calls(names.SGLANG_DECODE_FRAME)[1:] & ~has_prefill)
        return Iterations.of_phases(start, has_prefill, has_decode)

    def from_kernels(self, start: Ints) -> Iterator[Iterations]:
        """Yields what kernels say of the iterations that `start` opens, the most telling first."""
        events = self.loop.events
        kernels = events.with_name(self.loop.work, names.is_engine_kernel)
        if not len(kernels) or self.speculates:
            return

        def runs(rows: Ints) -> Flags:
            return np.isin(np.arange(len(start)), self._iteration_of(start, rows))

        def runs_any(pattern: Pattern[str]) -> Flags:
            return runs(events.with_name(self.loop.work, pattern.search))

        yield Iterations.of_phases(
            start, runs_any(names.SGLANG_PREFILL_KERNEL), runs_any(names.SGLANG_DECODE_KERNEL)
        )
        # Some engines have an attention kernel that only decodes.
        decodes = runs_any(names.DECODE_KERNEL)
        prompts = runs_any(names.PROMPT_KERNEL)
        is_decode = decodes & ~prompts
        yield Iterations.of_phases(start, prompts & ~decodes & is_decode.any(), is_decode)
        if (
            self.loop.sampled_iterations is None
            or not np.isin(start, self.loop.sampled_iterations.start).any()
        ):
            return
        # vLLM has attention in a graph only for decodes, in its default modes.
        stores = events.with_name(kernels, names.VLLM_CACHE_KERNEL.match)
        is_replayed = events.is_replayed(stores)
        is_decode = runs(stores[is_replayed]) & ~runs(stores[~is_replayed])
        found = Iterations.of_phases(start, np.zeros(len(start), bool), is_decode)
        yield replace(found, tokens=self.stored_tokens(start))

    def from_phase_ranges(self, start: Ints, end: Ints) -> Iterations | None:
        """Tells the phase of these intervals by a range `prefill` or `decode` that covers most."""
        events = self.loop.events
        if not len(prefills := events.with_name(self._ranges, names.PREFILL_RANGE.match)):
            return None
        decodes = events.with_name(self._ranges, names.DECODE_RANGE.match)
        in_prefill = events.time_of(prefills).length_within(start, end)
        in_decode = events.time_of(decodes).length_within(start, end)
        is_covered = 2 * (in_prefill + in_decode) > end - start
        # A step that inference cuts a little early or late touches the other phase.
        has_prefill = is_covered & (20 * in_prefill > in_decode)
        has_decode = is_covered & (20 * in_decode > in_prefill)
        return Iterations.of_phases(start, has_prefill, has_decode)

    def embedded_tokens(self, start: Ints, end: Ints) -> Ints:
        """The tokens in the first embedding of each interval, where an engine flattens a batch."""
        events = self.loop.events
        tokens = np.full(len(start), MISSING)
        if names.EMBEDDING_OP not in events.name.values:
            return tokens
        rows = events.with_name(events.of_kind(Kind.OP), names.EMBEDDING_OP.__eq__)
        rows = rows[np.argsort(events.start_ns[rows], kind="stable")]
        at = np.searchsorted(events.start_ns[rows], start)
        is_found = at < np.searchsorted(events.start_ns[rows], end)

        def flat_size(text: str) -> int:
            return size_in(text, lambda shapes: shapes[1][0] if len(shapes[1]) == 1 else None)

        shapes = self.loop.args.shapes.take(events.args[rows[at[is_found]]])
        tokens[is_found] = shapes.map(flat_size, np.int64, MISSING)
        return tokens
