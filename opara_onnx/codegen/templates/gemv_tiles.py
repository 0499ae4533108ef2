"""How a GEMV is shared out over the chip. The time model chooses."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from opara_onnx.codegen.ir.sectors import SECTOR_BYTES
from opara_passes.ir.integers import ceil_div
from opara_passes.ir.kernels import Demand
from opara_passes.perf.costs import kernel_load
from opara_passes.perf.occupancy import WARP
from opara_passes.perf.targets import Target

#: The most of the vector that a block holds in shared memory, and the most rounds in which it computes that.
MAX_VECTOR_BYTES, _MAX_ROUNDS = 32768, 8
#: The chunks of each column that a thread has in flight: as a rule, and at most, if that is all it will ever load.
_DEPTH, _MAX_DEPTH = 4, 6
#: Counted roughly: a thread's instructions outside the main loop, for itself and for each round, and more for a norm.
_FIXED, _PER_ROUND, _NORM, _NORM_PER_ROUND = 115, 30, 55, 20
#: And to put one element of the vector in shared memory.
_PER_ELEMENT = 12
#: An H100 can issue about so many instructions for each int4 weight that its memory delivers.
_INT4_INSTRUCTIONS, _INT4_PER_CHUNK = 4, 32
#: Of two tilings that take about as long, the one that leaves the SMs more idle is better.
_PRICE_OF_INSTRUCTIONS = 0.25


class GemvProblem(NamedTuple):
    batches: int
    #: The pairs of columns, and the 16-byte chunks of a column.
    half: int
    chunks: int
    #: The weights in a chunk, and the instructions that they take in the main loop.
    per_chunk: int
    chunk_instructions: int
    #: How many neighbouring lanes may take neighbouring chunks.
    lanes: tuple[int, ...]
    weight_bytes: int
    #: Of an accumulator.
    itemsize: int
    #: Whether the prologue reduces the whole vector, so that K cannot be split.
    normed: bool


@dataclass(frozen=True)
class GemvTiling:
    """As `GemvTile` in gemv.cuh."""

    problem: GemvProblem
    warps: int
    lanes: int
    slices: int
    rounds: int

    def __str__(self) -> str:
        numbers = (self.warps, self.lanes, self.slices, self.depth, self.rounds, str(self.splits > 1).lower())
        return f"GemvTile<{', '.join(map(str, numbers))}>"

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def pairs(self) -> int:
        return self.threads // self.slices // self.lanes

    @property
    def tiles(self) -> int:
        """Of one batch."""
        return ceil_div(self.problem.half, self.pairs)

    @property
    def chunks(self) -> int:
        """Of a column, in one split."""
        return min(4 * self.rounds * self.threads // self.problem.per_chunk, self.problem.chunks)

    @property
    def splits(self) -> int:
        return ceil_div(self.problem.chunks, self.chunks)

    @property
    def turns(self) -> int:
        return ceil_div(self.chunks, self.slices * self.lanes)

    @property
    def depth(self) -> int:
        return self.turns if self.turns <= _MAX_DEPTH else _DEPTH

    @property
    def blocks(self) -> int:
        return self.problem.batches * self.tiles * self.splits

    @property
    def instructions(self) -> int:
        """Of all threads."""
        problem = self.problem
        fixed = _FIXED + self.rounds * _PER_ROUND + problem.normed * (_NORM + self.rounds * _NORM_PER_ROUND)
        loop = 2 * self.pairs * ceil_div(self.chunks, self.lanes) * self.lanes * problem.chunk_instructions
        return self.blocks * (self.threads * fixed + self.chunks * problem.per_chunk * _PER_ELEMENT + loop)

    def fetched(self, element_bytes: float) -> int:
        """Bytes of sectors, if the prologue loads so many for an element of the vector. An odd column is read twice."""
        problem = self.problem
        weights = max(problem.weight_bytes, 2 * problem.batches * problem.half * problem.chunks * 16)
        return weights + self.blocks * round(self.chunks * problem.per_chunk * element_bytes + SECTOR_BYTES)

    @property
    def demand(self) -> Demand:
        """The vector, the first weights and the epilogue's operands travel together. Split-K adds three trips."""
        problem = self.problem
        useful = 4 * problem.batches * problem.half * problem.chunks * problem.per_chunk
        return Demand(
            self.blocks,
            self.threads,
            24 + 10 * self.depth + 4 * self.rounds,
            4 * self.rounds * self.threads * problem.itemsize + 512,
            useful,
            problem.weight_bytes,
            round_trips=ceil_div(self.turns, self.depth) + 3 * (self.splits > 1),
            weights=problem.weight_bytes,
            fetched=self.fetched(problem.itemsize * (1 + problem.normed)),
            padding=max(2 * self.instructions - useful, 0),
        )


@lru_cache(maxsize=256)
def best_tiling(problem: GemvProblem, target: Target) -> GemvTiling:
    """Every block computes the vector anew. For int4, tilings that spend too many instructions on that come last."""
    tilings = []
    for warps, lanes, slices in product((4, 8), problem.lanes, (1, 2, 4, 8)):
        whole = ceil_div(problem.chunks * problem.per_chunk, 4 * WARP * warps)
        most = min(MAX_VECTOR_BYTES // (4 * WARP * warps * problem.itemsize), _MAX_ROUNDS)
        for rounds in dict.fromkeys((whole,) if problem.normed else (whole, min(whole, most), min(whole, 2))):
            if slices <= warps and rounds <= most:
                tilings.append(GemvTiling(problem, warps, lanes, slices, rounds))
    weights = 2 * problem.batches * problem.half * problem.chunks * problem.per_chunk
    allowed = _INT4_INSTRUCTIONS * weights if problem.per_chunk == _INT4_PER_CHUNK else math.inf

    def cost(tiling: GemvTiling) -> tuple[bool, float]:
        load = kernel_load(tiling.demand, target)
        return tiling.instructions > allowed, load.micros * (1 + _PRICE_OF_INSTRUCTIONS * load.arithmetic)

    return min(tilings, key=cost)
