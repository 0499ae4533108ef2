"""Reductions. A thread group takes a row, sums it up, and may then spread results back over it.

All reductions of the same rows share one kernel, so Softmax and LayerNormalization are single
kernels, whether they come as one operator or decomposed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opara_onnx.codegen.ir.body import Body
from opara_onnx.codegen.ir.dtypes import BOOL, INT32, limits
from opara_onnx.codegen.ir.index import ZERO, Coordinates, Index, unflatten
from opara_onnx.codegen.ir.kernel import Kernel, StepBuilder
from opara_onnx.codegen.ir.launch import Storage
from opara_onnx.codegen.ir.live import trace_wanted
from opara_onnx.codegen.ir.scalar import all_of, argument, as_index, call, minimum, where
from opara_onnx.codegen.ir.sectors import SECTOR_BYTES, WARP, sector_bytes
from opara_onnx.codegen.ir.tensor import FusionRoot, Tensor, compute, elementwise
from opara_onnx.codegen.ir.value import Condition, Value, current, literal
from opara_onnx.codegen.ir.views import reshape, transpose
from opara_passes.ir.graph import Shape
from opara_passes.ir.integers import ceil_div

#: A longer row is worth a whole block, and a still longer one is cut into pieces for several blocks.
_WARP_ROW, _BLOCK_ROW = 1024, 1 << 15
_PIECE = 4096
#: Fewer rows than this leave the chip idle, so their groups grow once a thread would take more turns than this.
_FEW_ROWS, _MOST_TURNS = 4096, 8


def reduce(x: Tensor, axes: Collection[int], combine: str) -> Tensor:
    """Combines along `axes`, which are kept with size 1, by `Sum`, `Product`, `Maximum` or `Minimum`."""
    reduced = tuple(axis for axis in range(x.rank) if axis in axes and x.shape[axis] != 1)
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    lowest, highest = limits(x.dtype)
    neutral = {"Sum": 0, "Product": 1, "Maximum": lowest, "Minimum": highest}[combine]
    if not x.size:
        return compute(shape, x.dtype, lambda _: literal(neutral, x.dtype))
    if not reduced:
        return x
    rows = _Rows(x.shape, reduced)
    if rows.length > _BLOCK_ROW and x.size // rows.length < 32 and (piece := _piece(rows.length)):
        pieces = reshape(transpose(x, (*rows.kept, *reduced)), (x.size // rows.length, rows.length // piece, piece))
        return reshape(reduce(reduce(pieces, [2], combine), [1], combine), shape).materialised
    source = x.materialised if x.root not in (None, FusionRoot(rows)) or x.heavy else x

    def element(_: Coordinates) -> Value:
        group: _ThreadGroup = current().root_value
        return group.total(source, combine, neutral)

    return Tensor(shape, x.dtype, element, root=FusionRoot(_Rows(x.shape, reduced, source.order)))


def mean(x: Tensor, axes: Collection[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in set(axes))
    return elementwise(lambda total: call("quotient", total, argument(count, x.dtype)), reduce(x, axes, "Sum"))


def reduces_one_row(x: Tensor) -> bool:
    """Whether `x` follows from sums over as many elements as it has, as one normalised row does."""
    rows = x.root and x.root.core
    return isinstance(rows, _Rows) and not x.heavy and x.size == rows.length == math.prod(rows.shape)


def _piece(length: int) -> int | None:
    return next((piece for piece in range(_PIECE, 63, -1) if length % piece == 0), None)


@dataclass(frozen=True, eq=False)
class _Rows:
    shape: Shape
    axes: tuple[int, ...]
    #: How the reduced tensor lies in memory. It only tunes the kernel, so it does not tell rows apart.
    order: tuple[int, ...] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rows) and (self.shape, self.axes) == (other.shape, other.axes)

    def __hash__(self) -> int:
        return hash((self.shape, self.axes))

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.axes]

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def spreads(self, shape: Shape) -> bool:
        return shape == self.shape

    def launch(self, step: StepBuilder, tensor: Tensor, storage: Storage) -> None:
        assert tensor.root is not None
        group = _ThreadGroup(Kernel(step), self, spreading=tensor.size * self.length > math.prod(self.shape))
        with group.body.method("void run(int row, int thread_rank, bool active)") as body:
            active = Value("active", BOOL)
            if tensor.size == group.count:
                at = tensor.root.place(group.coordinates(ZERO))
                body.store(storage, at, tensor.read(at), when=active & Value("(thread_rank == 0)", BOOL))
            else:
                with group.sweep() as (position, mine):
                    at = tensor.root.place(position)
                    body.store(storage, at, tensor.read(at), when=all_of(active, mine))
        anywhere = group.coordinates(ZERO if tensor.size == group.count else Index.of("column", self.length))
        trace_wanted(group.body.kernel, "int row", tensor.root.place(anywhere), storage.live, "column")
        group.launch()


class _ThreadGroup:
    """One row kernel while it is traced."""

    def __init__(self, kernel: Kernel, rows: _Rows, spreading: bool) -> None:
        self.rows = rows
        self.count = math.prod(rows.shape) // rows.length
        self.order = [axis for axis in rows.order or range(len(rows.shape)) if rows.shape[axis] > 1]
        # Neighbouring threads should read neighbouring memory, be that along a row or across rows.
        self.across = self.order[-1] not in rows.axes
        narrow, wide = ((32, 8), (8, 64)) if self.across else ((4, 32), (1, 256))
        per_turn = narrow[1] * (4 if not self.across and rows.length % 4 == 0 else 1)
        waits = self.count < _FEW_ROWS and rows.length > _MOST_TURNS * per_turn
        self.groups, self.threads = wide if waits or rows.length > _WARP_ROW else narrow
        vector_width = 4 if not self.across and rows.length % 4 == 0 and rows.length >= 4 * self.threads else 1
        # A row that is read several times stays in registers, if a group can hold it with four elements each.
        self.resident = spreading and vector_width == 4 and rows.length <= _WARP_ROW
        if self.resident:
            self.threads = 1 << (rows.length // vector_width - 1).bit_length()
            self.groups = max(1, 128 // self.threads)
        self.name = f"ThreadGroup<{self.groups}, {self.threads}, {str(self.across).lower()}>"
        kernel.integer(self.count, "rows")
        self.body = Body(kernel, vector_width, self.count)
        self.body.root_value = self
        self._totals: dict[tuple[Tensor, str], Value] = {}

    def coordinates(self, position: Index) -> Coordinates:
        """Of the element at `position` in this group's row."""
        shape, axes = self.rows.shape, self.rows.axes
        inner = unflatten(position, shape, [axis for axis in self.order if axis in axes])
        outer_axes = [axis for axis in self.order if axis not in axes]
        outer = unflatten(Index.of("row", self.count), shape, outer_axes)
        return tuple(inner[axis] if axis in axes else outer[axis] for axis in range(len(shape)))

    @contextmanager
    def sweep(self) -> Iterator[tuple[Coordinates, Condition]]:
        """Traces one pass over the row. Gives a thread's elements, and whether they are its own."""
        body, vectors = self.body, self.rows.length // self.body.vector_width
        if not self.resident:
            with body.loop(vectors, start="thread_rank", stride=self.threads) as position:
                self._spread_lanes(position)
                body.runs *= body.vector_width
                yield self.coordinates(position * body.vector_width + body.component), True
            return
        # Threads past the end repeat the last. With no loop, each pass finds what the others computed.
        if "place" not in body.known:
            place = minimum(Value("thread_rank", INT32), argument(vectors - 1, INT32))
            body.known["place"] = as_index(place, vectors), place.equals(Value("thread_rank", INT32))
        position, mine = body.known["place"]
        self._spread_lanes(position)
        body.runs *= self.rows.length
        yield self.coordinates(position * body.vector_width + body.component), mine
        body.runs //= self.rows.length

    def _spread_lanes(self, position: Index) -> None:
        rows = self.groups if self.across else 1
        along = {digit.source.name: min(WARP // rows, digit.mod) for digit, _ in position.terms}
        self.body.lanes = {"row": min(rows, self.count), **along}

    def total(self, source: Tensor, combine: str, neutral: float) -> Value:
        body = self.body
        if (source, combine) not in self._totals:
            with body.outermost(self.count):
                start = literal(neutral, source.dtype)
                partial = body.declare(source.dtype, start.code, False)
                with self.sweep() as (at, mine):
                    value = where(mine, source.read(at), start)
                    body.write(f"{partial.code} = {combine}()({partial.code}, {value.code});", body.vector_width > 1)
                    body.kernel.operations += body.runs
                total = body.declare(source.dtype, f"{self.name}::reduce({partial.code}, {combine}())", False)
            self._totals[source, combine] = total
        return self._totals[source, combine]

    def launch(self) -> None:
        threads = self.groups * self.threads
        shared_bytes = 4 * threads if self.across or self.threads > 32 else 0
        grid = (ceil_div(self.count, self.groups), 1)
        kernel = self.body.kernel
        if not self.across:  # What a row loads or stores once takes a sector. Groups past the last row reload it.
            lanes, launched = tuple(self.body.lanes.items()), grid[0] * self.groups
            kernel.fetched = sum(
                round(max(sector_bytes(x, lanes) / self.count, SECTOR_BYTES) * (self.count if x.stores else launched))
                for x in self.body.requests
            )
        kernel.launch("rows", self.name, grid, threads, registers=40, shared_bytes=shared_bytes)
