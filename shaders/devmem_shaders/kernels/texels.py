"""Converts between dense BHWC and texels of four channels, seen as [H, S, B, W, 4]."""

import devmem_shaders as kl


@kl.Kernel
def pack_texels(texels: kl.Buffer, dense: kl.Buffer) -> None:
    row, part, image, column = kl.position()
    channels = dense.load((image, row, column, 4 * part), 4, count=dense.shape[3] - 4 * part)
    texels.store((row, part, image, column, 0), channels)


@kl.Kernel
def unpack_texels(dense: kl.Buffer, texels: kl.Buffer) -> None:
    row, part, image, column = kl.position()
    channels = texels.load((row, part, image, column, 0), 4)
    dense.store((image, row, column, 4 * part), channels, count=dense.shape[3] - 4 * part)
