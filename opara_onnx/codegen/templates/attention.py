"""`softmax(scores) @ v` in one kernel, where the scores are an elementwise function of `q @ k.T`.

The queries of all the heads that share keys are rows of one problem, so the keys are read once for them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opara_onnx.codegen.ir.body import Body
from opara_onnx.codegen.ir.dtypes import FLOAT32, INT32, widened
from opara_onnx.codegen.ir.index import Coordinates, Index, unflatten
from opara_onnx.codegen.ir.kernel import Kernel, StepBuilder
from opara_onnx.codegen.ir.launch import Role, Storage
from opara_onnx.codegen.ir.live import trace_wanted
from opara_onnx.codegen.ir.scalar import guarded, minimum, within
from opara_onnx.codegen.ir.tensor import FusionRoot, Tensor
from opara_onnx.codegen.ir.value import Value, current
from opara_onnx.codegen.templates import one_query
from opara_onnx.codegen.templates.caches import Appended, CachedKeys
from opara_onnx.codegen.templates.gemm import is_on_tiled_gemm, unit_of
from opara_onnx.codegen.templates.riders import Carrier, Result, Rider, trace_riders
from opara_onnx.codegen.templates.tiles import THREADS
from opara_passes.ir.graph import Shape
from opara_passes.ir.integers import ceil_div

#: For a batch item and a query, an int32: the keys from this one on are all masked. It never falls from one
#: query to the next.
Reach = Callable[[Index, Index], Value]

#: A larger head fits neither a thread's registers nor static shared memory.
_MAX_HEAD = 160
_WARP_ROWS, _BLOCK_ROWS = 16, 64
#: A block that takes one split of the keys gets at least this many, or merging costs more than it saves.
_MIN_KEYS_PER_SPLIT = 128
_MAX_SPLITS = 32


def can_fuse(q: Tensor, k: Tensor, v: Tensor) -> bool:
    largest = one_query.MAX_HEAD if q.shape[2] == 1 else _MAX_HEAD
    return widened(q.dtype) == FLOAT32 and k.size > 0 and max(k.shape[3], v.shape[3]) <= largest


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    reach: Reach | None,
    zero_if_masked: bool,
    *,
    zero_if_nan: bool = False,
) -> Tensor:
    """All are (batch, heads, rows, columns). `scores` is computed from `q @ k.T`.

    A row's weights are NaN if its keys are all masked, or if a score is NaN or +infinity. The flags make them 0
    instead: in the first case, or in all.
    """
    guard = "ZeroIfNaN" if zero_if_nan else "ZeroIfMasked" if zero_if_masked else "Unguarded"
    # Only the tiled GEMM's accumulators can be replaced by this kernel's.
    core = _Attention(q, k, v, scores if is_on_tiled_gemm(scores) else scores.materialised, reach, guard)
    return Tensor((*q.shape[:3], v.shape[3]), q.dtype, lambda _: current().root_value, root=FusionRoot(core))


@dataclass(frozen=True, eq=False)
class _Attention(Carrier):
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor
    reach: Reach | None
    guard: str

    def spreads(self, shape: Shape) -> bool:
        return False

    def carries(self, other: Tensor, storage: Storage) -> bool:
        return self.q.shape[2] == 1 and isinstance(other, Appended) and other.rider(storage) is not None

    def launch(self, step: StepBuilder, tensor: Tensor, storage: Storage, others: tuple[Result, ...] = ()) -> None:
        items, key_heads, keys, head_dim = self.k.shape
        queries, value_dim = self.q.shape[2], self.v.shape[3]
        repeats = math.gcd(_repeats(step, self.k), _repeats(step, self.v)) if queries == 1 else 1
        kernel, distinct = Kernel(step), key_heads // repeats
        item, head = unflatten(Index.of("batch", items * distinct), (items, distinct))
        group = self.q.shape[1] // distinct
        query, in_group = unflatten(Index.of("row", queries * group), (queries, group))
        row, key = (item, head * group + in_group, query), (item, head * repeats, Index.of("key", keys))

        _operand(kernel, "query(int batch, int row", self.q, row)
        cached = CachedKeys(key[2]) if queries == 1 else None
        for name, x in (("key", self.k), ("value", self.v)):
            if cached:
                _operand(kernel, f"cached_{name}(int batch, int key", x, key, x.size // repeats, cached)
            _operand(kernel, f"{name}(int batch, int key", x, key, x.size // repeats // (keys if cached else 1))
        with Body(kernel).method("int reach(int batch, int row)") as body:
            body.write(f"return {self.reach(item, query).code if self.reach else 'keys'};")
        body = Body(kernel, 1, self.scores.size)
        body.root_value = Value("qk", FLOAT32)
        with body.method("float score(int batch, int row, int key, float qk)"):
            body.write(f"return {self.scores.read((*row, key[2])).code};")
        _epilogue(kernel, tensor, storage, row, value_dim)

        kernel.integer(queries * group, "rows")
        kernel.integer(keys, "keys")
        kernel.operations += 2 * self.scores.size * (head_dim + value_dim)
        if cached:
            riders = [x.rider(place) for x, place in others if isinstance(x, Appended)]
            self._launch_for_one_query(kernel, items * distinct, group, cached, list(filter(None, riders)))
        else:
            self._launch_tiled(kernel)

    def _launch_for_one_query(
        self, kernel: Kernel, batches: int, group: int, cached: CachedKeys, riders: Sequence[Rider]
    ) -> None:
        (keys, head_dim), value_dim = self.k.shape[2:], self.v.shape[3]
        with Body(kernel).method("int cached(int batch)") as body:
            bounds = [bound() for bound in cached.bounds]
            body.write(f"return {functools.reduce(minimum, bounds, Value('keys', INT32)).code};")
        tile = one_query.OneQueryTile.of(group, max(head_dim, value_dim), keys, bool(bounds))
        row_tiles = ceil_div(group, tile.rows)
        splits = tile.splits(keys, batches * row_tiles, kernel.step.target.sms)
        self._bind_splits(kernel, batches, row_tiles, tile.rows, splits)
        # The length; the queries with the first keys and values; each further turn; and the merging of splits.
        kernel.round_trips += bool(self.reach) + ceil_div(tile.turns(keys), splits) + (3 if splits > 1 else 0)
        kernel.padding = 2 * kernel.operations  # Shuffles and the Softmax take twice the products' instructions.
        kernel.launch(
            "one_query",
            f"Head<{head_dim}, {value_dim}>, {tile}, {self.guard}",
            (trace_riders(kernel, riders, batches * row_tiles, tile.threads), splits),
            tile.threads,
            registers=tile.registers,
            shared_bytes=tile.shared_bytes,
        )

    def _launch_tiled(self, kernel: Kernel) -> None:
        step, head_dim, value_dim = kernel.step, self.k.shape[3], self.v.shape[3]
        grid, unit = self._share_out(kernel), unit_of(self.q.dtype, step)
        multiplier = "CudaCores<float>" if unit == "fp32" else unit.capitalize()
        if unit == "fp32":  # Each load of a key or a value then takes half of a sector.
            kernel.fetched += 4 * grid[0] * self.k.shape[2] * (head_dim + value_dim)
        columns = ceil_div(max(head_dim, value_dim), 32) * 32
        kernel.launch(
            "attention",
            f"Head<{head_dim}, {value_dim}>, WarpGemms<{multiplier}>, {self.guard}",
            grid,
            THREADS,
            unit=unit,
            registers=48 + columns,
            shared_bytes=_BLOCK_ROWS * (columns + 16) * 4 + 16,
        )

    def _share_out(self, kernel: Kernel) -> tuple[int, int]:
        """Chooses the grid. It reaches the kernel as arguments, so that one kernel serves all lengths."""
        items, key_heads, keys, _ = self.k.shape
        step, batches = kernel.step, items * key_heads
        rows = self.q.shape[1] // key_heads * self.q.shape[2]
        sliced = rows <= _BLOCK_ROWS // 2 or batches * ceil_div(rows, _BLOCK_ROWS) < 2 * step.target.sms
        row_tiles = ceil_div(rows, _WARP_ROWS if sliced else _BLOCK_ROWS)
        tiles = batches * row_tiles
        splits = min(2 * step.target.sms // tiles, keys // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS)
        splits = max(splits, 1) if sliced else 1
        # The queries; each tile of keys and then of values; the result; and the merging of splits.
        turns = ceil_div(keys, splits * (_BLOCK_ROWS if sliced else _WARP_ROWS))
        kernel.round_trips += 2 + 2 * turns + (3 if splits > 1 else 0)
        kernel.integer(sliced, "sliced")
        self._bind_splits(kernel, batches, row_tiles, _WARP_ROWS, splits)
        # Each head reads a mask again, and each warp that has a slice of the keys reads the same queries.
        queries = (_BLOCK_ROWS // _WARP_ROWS * splits - 1) * sliced * self.q.size * self.q.dtype.itemsize
        kernel.fetched += max(0, kernel.requested - sum(kernel.traffic.values())) + queries
        return tiles, splits

    def _bind_splits(self, kernel: Kernel, batches: int, row_tiles: int, rows: int, splits: int) -> None:
        step, (keys, head_dim), value_dim = kernel.step, self.k.shape[2:], self.v.shape[3]
        kernel.divisor(row_tiles, "row_tiles")
        split_tiles = batches * row_tiles if splits > 1 else 0
        kernel.pointer(step.allocate(32 * split_tiles * splits * rows * ceil_div(value_dim, 4)), "float*", "partials")
        kernel.pointer(step.allocate(4 * split_tiles, Role.COUNTERS), "u32*", "arrivals")
        kernel.fetched = sum(kernel.traffic.values()) + 4 * batches * (row_tiles - 1) * keys * (head_dim + value_dim)


def _repeats(step: StepBuilder, x: Tensor) -> int:
    """How many neighbouring heads are one and the same, as where an exporter has expanded grouped heads."""
    items, heads, keys, size = x.shape
    for times in (n for n in range(heads, 1, -1) if heads % n == 0):
        head = Index.of("head", heads // times) * times + Index.of("member", times)
        with Body(trial := Kernel(step)).method("void look()"):
            x[Index.of("item", items), head, Index.of("key", keys), Index.of("column", size)]
        if "member" not in trial.methods[-1]:
            return times
    return 1


def _operand(
    kernel: Kernel, head: str, x: Tensor, row: Coordinates, runs: int = 0, cached: CachedKeys | None = None
) -> None:
    """Traces a method that gives four neighbours in a row, with zeros past its end."""
    with Body(kernel, 4, runs or x.size).method(f"void {head}, int vector, float (&out)[4])") as body:
        body.root_value = cached
        column = Index.of("vector", ceil_div(x.shape[3], 4)) * 4 + body.component
        value = guarded(within(column, x.shape[3]), lambda: x[*row, column])
        body.write(f"out[l] = {value.code};", True)


def _epilogue(kernel: Kernel, tensor: Tensor, storage: Storage, row: Coordinates, value_dim: int) -> None:
    assert tensor.root is not None
    anywhere = tensor.root.place((*row, Index.of("column", value_dim)))
    trace_wanted(kernel, "int batch, int row", anywhere, storage.live, "column")
    vector_width = 4 if value_dim % 4 == 0 else 1
    body = Body(kernel, vector_width, tensor.size)
    body.root_value = Value("acc[l]" if vector_width > 1 else "acc[0]", FLOAT32, vector_width > 1)
    with body.method("void epilogue(int batch, int row, int column, const float* acc)"):
        at = tensor.root.place((*row, Index.of("column", value_dim // vector_width) * vector_width + body.component))
        body.store(storage, at, tensor.read(at))
