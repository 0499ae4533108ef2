"""Measures a token's host time beside that of a warm one-input run, and counts the bytes that a token moves.

    python -m tests.virtual_gpu -m benchmarks.decoding

The host's time leaves out the graph launch and the wait. The bytes are counted by the virtual GPU.
"""

import statistics
from dataclasses import replace
from functools import partial
from importlib import import_module
from unittest import mock

import numpy as np
import onnx

from benchmarks.host_time import host_seconds, without_waits
from models.decoders import DECODERS, SPELLINGS, decoder_model, step_inputs
from opara_onnx import Session
from opara_onnx.runtime.cuda.replay import Replay

_TINY = DECODERS["decoder-tiny"]
_ONE_INPUT = '<ir_version: 10, opset_import: ["": 20]> g (float[2, 4] x) => (float[2, 4] y) { y = Softmax(x) }'
_TOKEN = np.ones((1, 1), np.int64)


def host_time(spelling: str, layers: int) -> None:
    """The two take turns, so that the machine's moods affect both."""
    warm = partial(Session(onnx.parser.parse_model(_ONE_INPUT), "cuda").run, None, {"x": np.ones((2, 4), np.float32)})
    session = Session(decoder_model(replace(_TINY, layers=layers), spelling), "cuda", tune=False)
    tokens, runs = [], []
    with session.sequence() as sequence, mock.patch.object(Replay, "launch", lambda *_: None):
        for past in [*range(128)] * 8:
            if not past:
                sequence.reset()
            feeds = step_inputs(_TOKEN, past, positions=spelling != "GroupQueryAttention")
            tokens.append(host_seconds(partial(sequence.run, ["logits"], feeds)))
            runs.append(host_seconds(warm))
    token, run = statistics.median(tokens), statistics.median(runs)
    print(
        f"{spelling}, {layers} layers: {1e6 * token:.0f} us, {token / run:.1f} times a warm run (measured)", flush=True
    )


def moved_bytes(spelling: str) -> None:
    gpu, session = import_module("tests.virtual_gpu"), Session(decoder_model(_TINY, spelling), "cuda", tune=False)
    for past in (16, 250, 260, 510, 1030, 2040):
        cache = np.zeros((1, _TINY.key_heads, past, _TINY.head_size), np.float32)
        fed = {port.name: cache for port in session.get_inputs() if port.name.startswith("past")}
        positions = spelling != "GroupQueryAttention"
        with session.sequence() as sequence:
            sequence.run(["logits"], step_inputs(_TOKEN, past, positions=positions) | fed)
            before = gpu.stats()
            sequence.run(["logits"], step_inputs(_TOKEN, past + 1, positions=positions))
        written, sent = (gpu.stats()[key] - before[key] for key in ("written_bytes", "host_to_device_bytes"))
        print(f"{spelling}, a cache of {cache.nbytes * len(fed)} bytes: {written} written, {sent} sent (counted)")


if __name__ == "__main__":
    with without_waits():
        for name in SPELLINGS:
            for count in (1, 30):
                host_time(name, count)
    if import_module("tests.virtual_gpu").installed():
        for name in SPELLINGS:
            moved_bytes(name)
