"""The bytes that the time model is told of are those of the counted sectors, also where most lanes are idle."""

import numpy as np
import pytest

from benchmarks.kernels import MAX_MODEL_ERROR, count
from tests.support import Fixed, parse, random, single_node, virtual_gpu_only

PIECES = {f"x{n}": random(1, 2, seed=n) for n in range(6)}
JOINED = f"g ({', '.join(f'float[1, 2] {x}' for x in PIECES)}) => (y) {{ y = Concat <axis=1> ({', '.join(PIECES)}) }}"
CASES = {
    "a K shorter than a stage": single_node("MatMul", random(512, 8), Fixed(random(8, 64))),
    "a GEMV of one column": single_node("MatMul", random(1, 128), Fixed(random(128, 1))),
    "a GEMV of bytes": single_node("MatMulInteger", random(1, 2048, dtype="u1"), Fixed(random(2048, 1000, dtype="i1"))),
    "one short row": single_node("ReduceSum", random(1, 8)),
    "vectors of 32 bytes": single_node("Cast", random(256, dtype=np.int64), to=1),
    "attention": single_node("Attention", *(random(1, 2, 64, 32, seed=n) for n in range(3)), opset=23),
    "loads that few lanes make": (parse(JOINED), PIECES),
}


@virtual_gpu_only
@pytest.mark.parametrize("name", CASES)
def test_modelled_bytes_are_the_counted_ones(name):
    (run,) = count(*CASES[name], "fp32")
    assert abs(run.modelled_share - 1) < MAX_MODEL_ERROR
