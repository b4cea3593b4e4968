"""Measures devices and links, and compares them with the catalogue and with each other."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import median, median_high
from typing import NamedTuple

from steplens.core.notes import format_list
from steplens.core.units import plural
from steplens.devices.hardware import recognise_device
from steplens.doctor.job import DoctorJob, JobDevice, Work, time_calls
from steplens.doctor.results import CheckResult

_MIB = 2**20
_MAX_NAMED = 3
_ROUNDS = 4
# On a CPU, other programs slow any rank for a while, so a suspect gets this many rounds.
_MAX_CPU_ROUNDS = 16
_MIN_SLOW_ROUNDS = 0.75
_LINK_REPEATS = 5
_MAX_LINK_PASSES = 4
# Every pair within a group of this many devices is measured, and a few pairs between groups.
_GROUP = 8
_MAX_ROUNDS_BETWEEN_GROUPS = 3
# A sound device's large product and copy reach this much of the catalogue's peaks, and no more.
_MIN_PEAK_SHARE = {"matmul": 0.3, "copy": 0.5}
_MAX_PEAK_SHARE = 1.2
_MIN_LINK_PEAK_SHARE = 0.2
_LINK_KINDS = {"within": "within a host", "between": "to other hosts"}
_UNITS = {"matmul": "TFLOP/s", "copy": "GB/s"}
_RATE_NAMES = {"matmul": "multiplies", "copy": "copies"}


class _Sizes(NamedTuple):
    side: int
    copy_bytes: int
    link_bytes: int
    round_seconds: float
    min_device_share: float
    """Of the usual rate. Below it, a device is slow."""
    min_link_share: float


_CPU = _Sizes(384, 64 * _MIB, 2 * _MIB, 0.08, 2 / 3, 1 / 4)
_ACCELERATOR = _Sizes(8192, 512 * _MIB, 64 * _MIB, 0.25, 0.85, 0.6)


def _sizes(job: DoctorJob) -> _Sizes:
    return _CPU if job.is_cpu else _ACCELERATOR


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


class _RateMeter:
    """Measures this rank's devices in rounds, and shares each round's rates in `job.rates`."""

    def __init__(self, job: DoctorJob, kind: str) -> None:
        sizes = _sizes(job)
        backend = job.backend
        self._job = job
        self._rounds = job.rates.setdefault(kind, [[] for _ in job.devices])
        if kind == "matmul":
            self._amount = 2 * sizes.side**3 / 1e12
            self._work = {each.id: backend.matmul(each, sizes.side) for each in backend.devices}
        else:
            self._amount = 2 * sizes.copy_bytes / 1e9
            self._work = {each.id: backend.copy(each, sizes.copy_bytes) for each in backend.devices}
        # Ranks that share a host's cores and memory take turns.
        hosts = defaultdict(list)
        for device in job.devices:
            hosts[device.host].append(device.rank)
        ranks = {host: sorted(set(own)) for host, own in hosts.items()}
        self._turns = max(map(len, ranks.values())) if job.is_cpu else 1
        self._turn = ranks[backend.devices[0].host].index(backend.rank) if job.is_cpu else 0
        busiest = max(Counter(device.rank for device in job.devices).values())
        self._seconds = sizes.round_seconds * min(1, 4 / (self._turns * busiest))
        self._calls = {number: self._warm_up(work) for number, work in self._work.items()}
        job.gather()

    def run_round(self) -> None:
        rates: dict[int, float] = {}
        for turn in range(self._turns):
            own = [self._measure(number) for number in self._work if turn == self._turn]
            rates |= {number: rate for each in self._job.gather(own) for number, rate in each}
        for device, rounds in zip(self._job.devices, self._rounds, strict=True):
            rounds.append(rates[device.id])

    def _warm_up(self, work: Work) -> int:
        """Returns how many calls fill a round."""
        seconds = min(time_calls(self._job.backend, work, 1) for _ in range(3))
        return math.ceil(self._seconds / seconds)

    def _measure(self, number: int) -> tuple[int, float]:
        seconds = time_calls(self._job.backend, self._work[number], self._calls[number])
        return number, self._amount / seconds


def _measure_rates(job: DoctorJob) -> None:
    for kind in _UNITS:
        if not job.rates.get(kind, [[]])[0]:
            meter = _RateMeter(job, kind)
            for _ in range(1 if job.is_cpu and kind == "copy" else _ROUNDS):
                meter.run_round()


def check_rates(job: DoctorJob) -> CheckResult:
    _measure_rates(job)
    results = []
    for product in dict.fromkeys(device.product for device in job.devices):
        own = [at for at, device in enumerate(job.devices) if device.product == product]
        rates = {kind: median(median(job.rates[kind][at]) for at in own) for kind in _UNITS}
        results.append(compare_with_catalogue(product, job.backend.precision, rates, job.is_cpu))
    return next((result for result in results if result.status != "ok"), results[0])


def compare_with_catalogue(
    product: str, precision: str, rates: dict[str, float], is_cpu: bool
) -> CheckResult:
    """`rates` has the TFLOP/s of a `matmul`, and the GB/s that a `copy` reads and writes."""
    figures = {"tflops": rates["matmul"], "bandwidth_gb_s": rates["copy"]}
    sheet = None if is_cpu else recognise_device(product)
    peaks = (
        {"matmul": sheet.matrix_tflops(precision), "copy": sheet.bandwidth_gb_s} if sheet else {}
    )
    shares = {kind: rates[kind] / peak for kind, peak in peaks.items() if peak}
    matmul, copy = (
        f"{_format_rate(rates[kind])} {unit}" + (f" ({shares[kind]:.0%})" if kind in shares else "")
        for kind, unit in _UNITS.items()
    )
    message = f"{matmul} in {precision}, and {copy} to memory"
    message += f", of the catalogue's peaks for {sheet.name}." if sheet else "."
    fix = None
    if not (sheet or is_cpu):
        message += f" The catalogue does not have {product}."
        fix = "For utilisation and predictions, run steplens calibrate and pass its file."
    elif any(share > _MAX_PEAK_SHARE for share in shares.values()):
        fix = "The catalogue's entry does not fit: run steplens calibrate, and report this."
    elif any(share < _MIN_PEAK_SHARE[kind] for kind, share in shares.items()):
        fix = "That is low. Look for other processes on the GPU, a power limit or locked clocks."
    return CheckResult("rates", "warning" if fix else "ok", message, fix, figures=figures)


class Slow(NamedTuple):
    at: int
    rate: float
    share: float
    """Of the rate that is usual for its kind."""


def find_slow(
    rounds: Sequence[Sequence[float]],
    kinds: Sequence[Hashable],
    min_share: float,
    in_rounds: float = 0.5,
) -> list[Slow]:
    """Those that fall below `min_share` of the median of their kind, slowest first.

    Each has a rate for each round, and must fall below in at least the share `in_rounds` of them.
    Comparing round by round cancels what slows all of them for a while.
    """
    alike = defaultdict(list)
    for kind, own in zip(kinds, rounds, strict=True):
        alike[kind].append(own)
    usual = {kind: list(map(median_high, zip(*all_, strict=True))) for kind, all_ in alike.items()}
    slow = []
    for at, own in enumerate(rounds):
        shares = [rate / peers for rate, peers in zip(own, usual[kinds[at]], strict=True)]
        if sum(share < min_share for share in shares) >= in_rounds * len(shares):
            slow.append(Slow(at, median(own), median(shares)))
    return sorted(slow, key=lambda each: each.share)


def check_devices(job: DoctorJob) -> CheckResult:
    products = [device.product for device in job.devices]
    if len(set(products)) == len(products):
        return CheckResult("devices", "skipped", "It compares devices; use --ranks or a launcher.")
    _measure_rates(job)
    min_share = _sizes(job).min_device_share
    matmul = job.rates["matmul"]
    if job.is_cpu:
        meter = None
        while len(matmul[0]) < _MAX_CPU_ROUNDS and find_slow(matmul, products, min_share):
            meter = meter or _RateMeter(job, "matmul")
            meter.run_round()
    found = [
        (kind, slow)
        for kind in (["matmul"] if job.is_cpu else _UNITS)
        for slow in find_slow(job.rates[kind], products, min_share, _MIN_SLOW_ROUNDS)
    ]
    rates = [median(own) for own in matmul]
    figures = {"min_tflops": min(rates), "max_tflops": max(rates)}
    if not found:
        span = f"{_format_rate(min(rates))} to {_format_rate(max(rates))} TFLOP/s"
        if doubtful := job.is_cpu and find_slow(matmul, products, min_share):
            message = f"The rates vary too much to tell if {job.devices[doubtful[0].at]} is slow"
            fix = "Run it again when the machine is idle."
            return CheckResult("devices", "skipped", f"{message}: {span}.", fix, figures=figures)
        message = f"None of {len(rates)} devices is slow: {span}."
        return CheckResult("devices", "ok", message, figures=figures)
    sentences = [
        f"{job.devices[slow.at]} {_RATE_NAMES[kind]} at {_format_rate(slow.rate)} {_UNITS[kind]}, "
        f"{slow.share:.0%} of the others' rate"
        for kind, slow in found
    ]
    fix = "Look at its temperature, power limit and other processes, or leave its node out."
    if job.is_cpu:
        fix = "Look at its cores, its number of threads and other processes on its host."
    ranks = sorted({job.devices[slow.at].rank for _, slow in found})
    return CheckResult("devices", "failed", f"Slow: {_join(sentences)}.", fix, ranks, figures)


def _join(sentences: Sequence[str]) -> str:
    more = [f"and {len(sentences) - _MAX_NAMED} more"] if len(sentences) > _MAX_NAMED else []
    return "; ".join([*sentences[:_MAX_NAMED], *more])


Link = tuple[JobDevice, JobDevice]


def link_rounds(devices: Sequence[JobDevice]) -> Iterator[list[Link]]:
    """Rounds of pairs, with no device twice in a round. Their number does not grow with the job."""
    count = len(devices)
    far = [1 << bit for bit in range(_GROUP.bit_length() - 1, (count - 1).bit_length())]
    # With two partners in another group, a slow adapter shows apart from its partner's.
    far += [_GROUP + 1] if len(far) == 1 else []
    for flip in (*range(1, _GROUP), *far[: _MAX_ROUNDS_BETWEEN_GROUPS - 1], *far[2:][-1:]):
        pairs = [(at, at ^ flip) for at in range(count) if at < at ^ flip < count]
        if pairs:
            yield [(devices[first], devices[second]) for first, second in pairs]


def _measure_links(job: DoctorJob) -> dict[Link, float]:
    """The best rate of each link, in GB/s each way."""
    backend = job.backend
    size_bytes = _sizes(job).link_bytes
    rates: dict[Link, float] = {}
    for links in link_rounds(job.devices):
        own = []
        for at, (first, second) in enumerate(links):
            if backend.rank in (first.rank, second.rank):
                work = backend.exchange(first, second, size_bytes)
                # The first call connects the two.
                time_calls(backend, work, 1)
                seconds = min(time_calls(backend, work, 4) for _ in range(_LINK_REPEATS))
                own.append((at, size_bytes / seconds / 1e9))
        for at, rate in (each for listed in job.gather(own) for each in listed):
            # One end may finish before the other has received.
            rates[links[at]] = min(rate, rates.get(links[at], math.inf))
    return rates


def check_links(job: DoctorJob) -> CheckResult:
    if len(job.devices) < 2:
        return CheckResult("links", "skipped", "One device has no links.")
    rates: dict[Link, float] = {}
    for _ in range(_MAX_LINK_PASSES):
        rates = {link: max(rate, rates.get(link, 0)) for link, rate in _measure_links(job).items()}
        result = judge_links(rates, _sizes(job).min_link_share)
        if result.status != "failed":
            break
    return result


def judge_links(rates: dict[Link, float], min_share: float) -> CheckResult:
    """Compares links within hosts with each other, and those between hosts with each other."""
    links = list(rates)
    kinds = ["within" if first.host == second.host else "between" for first, second in links]
    usual = {
        kind: median_high(
            rates[link] for link, own in zip(links, kinds, strict=True) if own == kind
        )
        for kind in dict.fromkeys(kinds)
    }
    figures = {f"{kind}_hosts_gb_s": rate for kind, rate in usual.items()}
    peers = list(zip(kinds, _crosses_rails(links), strict=True))
    if slow := find_slow([[rate] for rate in rates.values()], peers, min_share):
        message, ranks = _describe_slow_links(links, kinds, slow)
        fix = "Check its cable, adapter and PCIe width; NCCL_DEBUG=INFO shows the path taken."
        return CheckResult("links", "failed", f"Slow: {message}.", fix, ranks, figures)
    typical = format_list(
        f"{_format_rate(r)} GB/s {_LINK_KINDS[kind]}" for kind, r in usual.items()
    )
    message = f"{typical}, each way, over {plural(len(links), 'link')}."
    sheet = recognise_device(links[0][0].product)
    peak = sheet.link_gb_s if sheet and sheet.link == "switch" else None
    if peak and usual.get("within", peak) < _MIN_LINK_PEAK_SHARE * peak:
        message += f" The catalogue has {_format_rate(peak)} GB/s within a host."
        fix = "Check NCCL_P2P_DISABLE, that ranks see each other's GPUs, and the fabric manager."
        return CheckResult("links", "warning", message, fix, figures=figures)
    return CheckResult("links", "ok", message, figures=figures)


def _crosses_rails(links: Sequence[Link]) -> list[bool]:
    """Whether each joins different places of two hosts, which some networks make slower."""
    counts = Counter[str]()
    place = {}
    for device in sorted({end for link in links for end in link}):
        place[device] = counts[device.host]
        counts[device.host] += 1
    return [first.host != second.host and place[first] != place[second] for first, second in links]


def _describe_slow_links(
    links: Sequence[Link], kinds: Sequence[str], slow: Sequence[Slow]
) -> tuple[str, list[int]]:
    """Names a device if all of its several links of one kind are slow, and else each link."""
    measured = Counter((end, kind) for link, kind in zip(links, kinds, strict=True) for end in link)
    failed = Counter((end, kinds[each.at]) for each in slow for end in links[each.at])
    sentences: dict[str, str] = {}
    ranks: set[int] = set()
    for each in slow:
        kind = kinds[each.at]
        ends = links[each.at]
        culprits = [end for end in ends if 1 < failed[end, kind] == measured[end, kind]]
        what = f"the link between {ends[0]} and {ends[1]}"
        if len(culprits) == 1:
            what = f"every link of {culprits[0]} {_LINK_KINDS[kind]}"
        rate = f"{_format_rate(each.rate)} GB/s, {each.share:.0%} of the others' rate"
        sentences.setdefault(what, f"{what} carries {rate}")
        ranks |= {end.rank for end in culprits or ends}
    return _join(list(sentences.values())), sorted(ranks)
