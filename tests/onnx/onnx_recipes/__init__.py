"""For each operator, a function that makes up a valid node: see `onnx_generator.Draft`."""

from onnx_recipes import (  # noqa: F401  (importing them registers their recipes)
    elementwise,
    features,
    microsoft,
    products,
    quantization,
    reductions,
    resizing,
    selection,
    sequences,
    shapes,
    transformers,
)
