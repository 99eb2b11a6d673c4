"""Every kernel of devmem, written once for all backends."""
