"""A cache that grows through GroupQueryAttention, beside ONNX Runtime."""

import logging

import numpy as np
import pytest
from onnx_support import normal, parse, reference

import devmem
from devmem.errors import OutOfRange

TEXT = """(float[1, S, 128] x, float[1, 2, P, 16] k, float[1, 2, P, 16] v, int32[1, T] mask)
    => (float[1, S, 64] y, float[1, 2, T, 16] keys, float[1, 2, T, 16] values) {
    lengths = ReduceSum <keepdims = 0> (mask, axes)
    last = Sub(lengths, one)
    shape = Shape(mask)
    wide = Gather(shape, one)
    total = Cast <to = 6> (wide)
    y, keys, values = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = 1> (x, "", "", k, v, last, total, cos, sin)
}"""
MODEL = parse(TEXT, axes=[1], one=np.int32(1), cos=normal(99, 8), sin=normal(99, 8, seed=1))


def test_later_tokens_compile_nothing(cpu, caplog):
    program, cache = devmem.onnx.load(MODEL, cpu), [normal(1, 2, 0, 16)] * 2
    with caplog.at_level(logging.INFO, "devmem"):
        for step, tokens in enumerate([11, *[1] * 8]):
            if step == 4:
                caplog.clear()
            mask = np.ones((1, cache[0].shape[2] + tokens), np.int32)
            inputs = normal(1, tokens, 128, seed=step), *cache, mask
            results = [x.numpy() for x in program(*inputs)]
            for result, expected in zip(results, reference(MODEL, *inputs), strict=True):
                np.testing.assert_allclose(result, expected, 1e-4, 1e-5)
            cache = results[1:]
    assert not caplog.records


def test_a_length_that_leaves_out_past_tokens_is_an_error(cpu):
    program, past = devmem.onnx.load(MODEL, cpu), normal(1, 2, 3, 16)
    with pytest.raises(OutOfRange, match="does not fit its cache"):
        program(normal(1, 1, 128), past, past, np.int32([[1, 1, 0, 1]]))[0].numpy()
