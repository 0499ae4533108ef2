"""GEMMs with M = 1 and constant weights. A norm before one is its prologue, and a gate after one is in its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opara_onnx.codegen.ir.body import Access, Body
from opara_onnx.codegen.ir.budget import Budget
from opara_onnx.codegen.ir.dtypes import BOOL, C_TYPES, widened
from opara_onnx.codegen.ir.hoisting import loads_of, preload
from opara_onnx.codegen.ir.index import ZERO, Coordinates, Index, unflatten
from opara_onnx.codegen.ir.kernel import Kernel, StepBuilder
from opara_onnx.codegen.ir.launch import Role, Storage
from opara_onnx.codegen.ir.live import trace_wanted
from opara_onnx.codegen.ir.scalar import call, cast, guarded, where, within
from opara_onnx.codegen.ir.tensor import FusionRoot, Tensor
from opara_onnx.codegen.ir.value import Value, current, literal
from opara_onnx.codegen.templates.gemv_tiles import MAX_VECTOR_BYTES, GemvProblem, GemvTiling, best_tiling
from opara_onnx.codegen.templates.gemv_weights import BlockWeights, DenseWeights
from opara_onnx.codegen.templates.rows import reduces_one_row
from opara_passes.ir.graph import DType, Shape
from opara_passes.ir.integers import ceil_div

#: The vector's element at (batch, 0, k).
Operand = Callable[[Index, Index, Index], Value]
#: How weights are prepacked depends on the step's precision and GPU.
Weights = Callable[[StepBuilder], DenseWeights | BlockWeights]


def gemv(shape: Shape, size_k: int, dtype: DType, a: Operand, b: Weights, vector: Tensor | None = None) -> Tensor:
    """The result has the shape (batches, 1, N). `vector` is the tensor that `a` reads, if that is all it does."""
    fits = size_k % 4 == 0 and size_k * widened(dtype).itemsize <= MAX_VECTOR_BYTES
    norm = vector if vector and fits and vector.size == size_k and reduces_one_row(vector) else None
    return Tensor(
        shape, dtype, lambda _: current().root_value, root=FusionRoot(_Gemv(shape, size_k, dtype, a, b, norm))
    )


def half_of(x: Tensor, ranges: dict[int, range]) -> Tensor | None:
    """The slice, if it is one half of a GEMV's columns. What combines both halves then stays in its kernel."""
    core = x.root and x.root.core
    if not (x.root and isinstance(core, _Gemv) and all(after for _, after in x.root.path) and x.rank):
        return None
    half, cut = x.size // 2, {axis: kept for axis, kept in ranges.items() if kept != range(x.shape[axis])}
    sides = [{x.rank - 1: range(start, start + half)} for start in (0, half)]
    # Quantised columns are interleaved by eights.
    if not x.size == x.shape[-1] == core.shape[2] or x.size % 16 or cut not in sides:
        return None
    side, shape = sides.index(cut), (*x.shape[:-1], half)

    def element(at: Coordinates) -> Value:
        current().root_value = Value(f"acc[{side}]", widened(core.dtype))
        return x.read((*at[:-1], at[-1] + side * half))

    return Tensor(shape, x.dtype, element, root=FusionRoot(_Halves(core)).reshaped((1, 1, half), shape), heavy=x.heavy)


@dataclass(frozen=True, eq=False)
class _Gemv:
    shape: Shape
    size_k: int
    dtype: DType
    a: Operand
    b: Weights
    #: The vector, if each block works out its reductions too.
    norm: Tensor | None

    def spreads(self, shape: Shape) -> bool:
        return False

    def launch(self, step: StepBuilder, tensor: Tensor, storage: Storage, gated: bool = False) -> None:
        batches, _, size_n = self.shape
        kernel, wide = Kernel(step), widened(self.dtype)
        weights = self.b(step).bind(kernel, batches, wide)
        tiling = best_tiling(GemvProblem(batches, *weights[1:], wide.itemsize, bool(self.norm)), step.target)
        early = loads_of(kernel, lambda trial: self._prologue(trial, tiling)) if self.norm else ()
        element_bytes = self._prologue(kernel, tiling, early).requested_bytes() / (batches * self.size_k)
        early = loads_of(kernel, lambda trial: self._epilogue(trial, tensor, storage, gated))
        self._epilogue(kernel, tensor, storage, gated, early)

        kernel.methods.append(f"static constexpr bool BATCHED = {str(batches > 1).lower()};")
        kernel.integer(size_n, "n")
        kernel.integer(weights.half, "half")
        kernel.integer(weights.chunks, "chunks")
        kernel.divisor(tiling.tiles, "tiles")
        if tiling.splits > 1:
            partials = step.allocate(tiling.blocks * 2 * tiling.pairs * wide.itemsize)
            kernel.pointer(partials, f"{C_TYPES[wide]}*", "partials")
            kernel.pointer(step.allocate(4 * batches * tiling.tiles, Role.COUNTERS), "u32*", "arrivals")
        demand = tiling.demand
        kernel.operations += demand.operations
        kernel.round_trips += demand.round_trips
        kernel.fetched, kernel.padding = tiling.fetched(element_bytes), demand.padding
        kernel.launch(
            "gemv",
            f"{tiling}, {weights.c_type}, {str(gated).lower()}",
            (batches * tiling.tiles, tiling.splits),
            tiling.threads,
            registers=demand.registers,
            shared_bytes=demand.shared_bytes,
        )

    def _prologue(self, kernel: Kernel, tiling: GemvTiling, early: Sequence[Access] = ()) -> Body:
        """Traces the method that gives a thread's elements of the vector, with zeros past its end."""
        wide, batch = widened(self.dtype), Index.of("batch", self.shape[0])
        body = Body(kernel, 4, ceil_div(self.shape[0] * self.size_k, tiling.rounds))
        with body.method(f"void prologue(int batch, int first, {C_TYPES[wide]} (&out)[{tiling.rounds}][4])"):
            rounds = body.root_value = _Rounds(body, tiling, self.size_k)
            preload(body, early, {"l", *rounds.names})
            for number, k, own in rounds:
                if self.norm:
                    value = self.norm.read((ZERO, ZERO, k))
                else:
                    value = guarded(within(k, self.size_k), lambda: self.a(batch, ZERO, k))  # noqa: B023
                body.write(f"out[{number}][l] = {where(own, cast(value, wide), 0).code};", True)
        return body

    def _epilogue(
        self, kernel: Kernel, tensor: Tensor, storage: Storage, gated: bool, early: Sequence[Access] = ()
    ) -> Body:
        assert tensor.root is not None
        batches, wide = self.shape[0], widened(self.dtype)
        at = tensor.root.place((Index.of("batch", batches), ZERO, Index.of("column", tensor.size // batches)))
        trace_wanted(kernel, "int batch", at, storage.live, "column")
        body = Body(kernel, 1, tensor.size)
        body.root_value = Value("acc[0]", wide)
        with body.method("void epilogue(int batch, int column, bool active, Sums sums)"):
            preload(body, early, {"batch", "column"}, _ACTIVE)
            body.write(f"{C_TYPES[wide]} acc[{1 + gated}];")
            body.write("if (!sums(acc)) return;")
            with body.masked(_ACTIVE):
                body.store(storage, at, tensor.read(at))
        kernel.methods[-1] = f"template <typename Sums> {kernel.methods[-1]}"
        return body


_ACTIVE = Value("active", BOOL)


@dataclass(frozen=True)
class _Halves:
    """A GEMV whose result is a function of two columns, half of N apart."""

    whole: _Gemv

    def spreads(self, shape: Shape) -> bool:
        return False

    def launch(self, step: StepBuilder, tensor: Tensor, storage: Storage) -> None:
        self.whole.launch(step, tensor, storage, gated=True)


class _Rounds:
    """A thread's share of the vector, which stays in registers. It stands in for the thread group of rows.py."""

    def __init__(self, body: Body, tiling: GemvTiling, size_k: int) -> None:
        self._body, self._group = body, f"ThreadGroup<1, {tiling.threads}, false>"
        self._vectors = ceil_div(size_k, 4)
        self._totals: dict[tuple[Tensor, str], Value] = {}
        self.names = [f"vector{number}" for number in range(tiling.rounds)]
        last = body.kernel.integer(self._vectors - 1)
        self._own = []
        for number, name in enumerate(self.names):  # Threads past the end repeat the last.
            place = f"first + {number * tiling.threads}"
            body.write(f"const int {name} = min({place}, {last});")
            self._own.append(body.declare(BOOL, f"{place} <= {last}", False))

    def __iter__(self) -> Iterator[tuple[int, Index, Value]]:
        """Each round's number, its positions, and whether they are the thread's own. Only the first is budgeted."""
        kernel = self._body.kernel
        budget = kernel.budget
        for number, (name, own) in enumerate(zip(self.names, self._own, strict=True)):
            yield number, Index.of(name, self._vectors) * 4 + self._body.component, own
            kernel.budget = Budget()
        kernel.budget = budget

    def total(self, source: Tensor, combine: str, neutral: float) -> Value:
        body, start = self._body, literal(neutral, source.dtype)
        if (source, combine) not in self._totals:
            whole = start
            for _, k, own in self:
                value, partial = source.read(unflatten(k, source.shape)), body.declare(source.dtype, start.code, False)
                body.write(f"{partial.code} = {combine}()({partial.code}, {value.code});", True)
                whole = call(f"{combine}()", whole, where(own, partial, start))
            code = f"{self._group}::reduce({whole.code}, {combine}())"
            self._totals[source, combine] = body.declare(source.dtype, code, False)
        return self._totals[source, combine]
