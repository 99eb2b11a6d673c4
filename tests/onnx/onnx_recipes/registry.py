"""The recipes by operator, and the names that they all use."""

import numpy as np
from onnx import helper

RECIPES = {}
F32, I32 = np.dtype("float32"), np.dtype("int32")
BYTES = np.dtype("uint8"), np.dtype("int8")
FLAG = [0, 1]
code_of = helper.np_dtype_to_tensor_dtype


def recipe(names):
    def register(function):
        RECIPES.update(dict.fromkeys(names.split(), function))
        return function

    return register
