"""Whole networks for the tests."""

import functools

from devmem.demo import photos


@functools.cache
def photo(name):
    return photos.preprocess(photos.sample(name))


def quantized(source, target, form, activations, samples):
    """Quantise with ONNX Runtime, after its own folding of batch norm."""
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        def __init__(self):
            self.left = iter(samples)

        def get_next(self):
            return next(self.left, None)

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    quantization.quantize_static(
        target,
        target,
        Samples(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=True,
    )
    return target
