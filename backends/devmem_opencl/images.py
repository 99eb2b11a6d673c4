"""Images with four channels, in the formats that every device with images must offer."""

from typing import Any, NamedTuple

import pyopencl as cl

from devmem.vendor import Image

_ORIGIN = (0, 0, 0)
_CHANNEL_TYPES = {
    "float16": cl.channel_type.HALF_FLOAT,
    "float32": cl.channel_type.FLOAT,
    "int8": cl.channel_type.SIGNED_INT8,
    "int16": cl.channel_type.SIGNED_INT16,
    "int32": cl.channel_type.SIGNED_INT32,
    "uint8": cl.channel_type.UNSIGNED_INT8,
    "uint16": cl.channel_type.UNSIGNED_INT16,
    "uint32": cl.channel_type.UNSIGNED_INT32,
}
_AXES = {"texture_3d": 3, "texture_2d": 2, "texture_array": 3, "image_buffer": 1}


def image_limits(device: cl.Device) -> dict[str, Any]:
    if not device.image_support:
        return {}
    volume = device.image3d_max_width, device.image3d_max_height, device.image3d_max_depth
    return {
        "image_dtypes": tuple(_CHANNEL_TYPES),
        "max_texture_3d": volume,
        "max_texture_2d": (device.image2d_max_width, device.image2d_max_height),
        "max_texture_layers": device.image_max_array_size,
        "max_image_buffer": device.image_max_buffer_size,
    }


class ImageBlock(NamedTuple):
    memory: cl.Image
    image: Image
    buffer: cl.Buffer | None
    """What an image buffer lies in."""

    @classmethod
    def create(cls, queue: cl.CommandQueue, image: Image, buffer: cl.Buffer | None) -> "ImageBlock":
        flags = cl.mem_flags.READ_WRITE
        if image.kind == "texture_3d" and "cl_khr_3d_image_writes" not in queue.device.extensions:
            flags = cl.mem_flags.READ_ONLY  # for kernels: copies can still write it
        memory = cl.create_image(
            queue.context,
            flags,
            cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[image.dtype.name]),
            image.extent[: _AXES[image.kind]],
            is_array=image.kind == "texture_array",
            buffer=buffer,
        )
        if buffer is None:
            try:  # drivers reserve an image's memory at its first use
                texel = bytes(4 * image.dtype.itemsize)
                cl.enqueue_copy(queue, memory, texel, origin=_ORIGIN, region=(1, 1, 1))
            except cl.Error:
                memory.release()
                raise
        return cls(memory, image, buffer)

    def fill(self, queue: cl.CommandQueue, source: cl.Buffer, offset: int) -> cl.Event:
        if self.buffer is not None:
            size = self.image.nbytes
            return cl.enqueue_copy(queue, self.buffer, source, byte_count=size, src_offset=offset)
        return cl.enqueue_copy(queue, self.memory, source, **self._whole(offset))

    def copy_to(self, queue: cl.CommandQueue, target: cl.Buffer, offset: int) -> cl.Event:
        if self.buffer is not None:
            size = self.image.nbytes
            return cl.enqueue_copy(queue, target, self.buffer, byte_count=size, dst_offset=offset)
        return cl.enqueue_copy(queue, target, self.memory, **self._whole(offset))

    def release(self) -> None:
        self.memory.release()
        if self.buffer is not None:
            self.buffer.release()

    def _whole(self, offset: int) -> dict[str, Any]:
        return {"offset": offset, "origin": _ORIGIN, "region": self.image.extent}
