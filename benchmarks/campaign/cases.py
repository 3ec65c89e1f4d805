"""The table of faults: every site with every value and shape, and every way to time them."""

import dataclasses
import itertools
import random


@dataclasses.dataclass(frozen=True)
class Site:
    """What a run needs for a fault to occur at the site."""

    checkpoint: str = "none"
    attention: str = "own"
    ranks: int = 1
    #: Steps that its sensor needs before it can find anything.
    lead: int = 0


_SEGMENTS = Site(checkpoint="non-reentrant")
#: Where it depends on a fault's size whether it is seen.
CHECKSUM_SITES = (
    *("matmul:forward", "matmul:dgrad", "matmul:wgrad", "store"),
    *("attention:O", "attention:dQ", "attention:dK", "attention:dV"),
)
SITES = {
    **dict.fromkeys(CHECKSUM_SITES, Site()),
    **dict.fromkeys(("scores:forward", "scores:backward"), Site(attention="fused")),
    **dict.fromkeys(("saved", "recompute:forward", "recompute:recompute"), _SEGMENTS),
    "weight": Site(ranks=3, lead=3),
    # No drill reaches these, so `operators.py` spoils them.
    **dict.fromkeys(("other:forward", "other:backward"), Site()),
    **dict.fromkeys(("other:forward:checkpointed", "other:backward:checkpointed"), _SEGMENTS),
}
VALUES = (
    *("add:0.004", "add:1", "bit:16", "bit:22", "bit:26", "bit:30", "bits:4"),
    *("scale:3", "sign", "zero", "unwritten", "nan", "inf"),
)
SHAPES = ("element", "run4", "stride:37", "block", "sm:0")
#: The first step of the fault, and the rest of the spec. A checkpointed segment is watched closely
#: for its first 50 passes, and `late` comes after them.
TIMINGS = {
    "once": (1, ""),
    "late": (52, ""),
    "range": (1, ",range=1e-5:1"),
    "rate": (1, ",rate=0.2"),
    "always": (1, ",always"),
}
_VALUES_OF_OTHER_TIMINGS = ("bit:22", "sign", "zero", "nan")
_OTHER_CASES = 30


@dataclasses.dataclass(frozen=True)
class Case:
    site: str
    value: str
    shape: str
    timing: str
    seed: int = 0

    @property
    def step(self) -> int:
        return TIMINGS[self.timing][0] + SITES[self.site].lead

    @property
    def is_drill(self) -> bool:
        return not self.site.startswith("other:")

    @property
    def spec(self) -> str:
        rank = ",rank=1" if SITES[self.site].ranks > 1 else ""
        return (
            f"site={self.site},value={self.value},shape={self.shape},step={self.step},"
            f"seed={self.seed}{TIMINGS[self.timing][1]}{rank}"
        )


def _cases_at(site: str, timings: list[str]) -> list[Case]:
    if site.startswith("other:"):
        late = "late" in timings and SITES[site].checkpoint != "none"
        return [Case(site, "sign", "element", "late" if late else "once")] * _OTHER_CASES
    cases = []
    for timing in timings:
        if timing == "once":
            cases += [Case(site, *pair, timing) for pair in itertools.product(VALUES, SHAPES)]
        elif timing != "late" or SITES[site].checkpoint != "none":
            cases += [Case(site, value, "element", timing) for value in _VALUES_OF_OTHER_TIMINGS]
    return cases


def table(sites: list[str], timings: list[str], per_site: int | None, seed: str) -> list[Case]:
    """All cases of those sites, or `per_site` of each, drawn from the seed."""
    cases = []
    for site in sites:
        generator = random.Random(f"{seed} {site}")
        every = _cases_at(site, timings)
        generator.shuffle(every)
        cases += [
            dataclasses.replace(case, seed=generator.getrandbits(31))
            for case in itertools.islice(itertools.cycle(every), per_site or len(every))
        ]
    return cases
