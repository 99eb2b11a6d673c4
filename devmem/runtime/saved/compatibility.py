"""Which devices can run the kernels, and the plan, that were made for one of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devmem.memory.device import Device


def described(device: Device) -> dict[str, Any]:
    """What a file says of the device that it was built for."""
    adapter, limits, target = device.adapter, device.limits, device.target
    return {
        "backend": device.backend,
        "name": adapter.name.removesuffix(" (builds only)"),
        "driver": adapter.driver,
        "features": None if adapter.features is None else sorted(adapter.features),
        "granule": device.allocator.granule,
        "limits": {
            "max_allocation": limits.max_allocation,
            "max_binding": limits.max_binding,
            "max_groups": limits.max_groups,
            "group_size": target.group_size,
            "group_memory": target.group_memory,
            "bindings": target.bindings,
            "loop_budget": target.loop_budget,
        },
    }


def obstacle(built: dict[str, Any], device: Device) -> str:
    """Why the device cannot run a program that was built for the described one. Empty if it can."""
    own = described(device)
    if built["backend"] != own["backend"]:
        return f"is a device of the {own['backend']} backend"
    if built["features"] is None:
        if (built["name"], built["driver"]) != (own["name"], own["driver"]):
            return f"has the driver {own['driver']}, and the file needs {built['driver']}"
    else:
        running = device.adapter.packer or device.adapter
        if lacking := [x for x in built["features"] if x not in (running.features or ())]:
            return f"lacks {', '.join(lacking)}"
    if built["granule"] != own["granule"]:
        return f"aligns its buffers to {own['granule']} bytes, not to {built['granule']}"
    for name, assumed in built["limits"].items():
        limit = own["limits"][name]
        # Nothing that fits its memory can exceed a limit of that size.
        if limit not in (None, device.limits.memory) and (assumed is None or limit < assumed):
            return f"has a {name} of only {limit:,}"
    return ""
