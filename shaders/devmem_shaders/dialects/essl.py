"""ESSL 3.10 for OpenGL ES: buffers at bindings 0, 1, ..., and words in the uniform `words`."""

from devmem_shaders.dialects.glsl import Glsl
from devmem_shaders.dialects.renderer import Source

_HEADER = """\
#version 310 es
#ifdef GL_EXT_gpu_shader5
#extension GL_EXT_gpu_shader5 : require
#else
#define precise
#define fma(a, b, c) ((a) * (b) + (c))
#endif
precision highp float;
precision highp int;"""


class Essl(Glsl):
    def preamble(self, source: Source) -> list[str]:
        return [_HEADER, f"uniform int words[{max(source.words, 1)}];"]
