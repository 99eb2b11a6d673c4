"""The OpenGL ES 3.1 backend: shader storage buffers and compute shaders, through headless EGL."""

from collections.abc import Sequence
from typing import Any

from devmem.vendor import Adapter, Backend, BackendUnavailable, Driver


class GlesBackend(Backend):
    api_version = 1

    def adapters(self) -> Sequence[Adapter]:
        try:
            from devmem_gles.adapters import list_adapters
        except ModuleNotFoundError as error:
            raise BackendUnavailable(f"{error}. Install devmem with its 'gles' extra.") from error
        except (ImportError, AttributeError) as error:  # PyOpenGL raises both for a missing library
            raise BackendUnavailable(
                f"PyOpenGL cannot load EGL and OpenGL ES ({error}). Install them and your GPU's "
                "driver or Mesa's (Debian: libegl1 libgles2 libegl-mesa0 libgl1-mesa-dri), and "
                "leave PYOPENGL_PLATFORM unset or 'egl'."
            ) from error
        return list_adapters()

    def open(self, adapter: Adapter) -> Driver[Any, Any, Any]:
        from devmem_gles.driver import GlesDriver

        return GlesDriver(adapter)


backend = GlesBackend()
