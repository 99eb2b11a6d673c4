"""Regions, allocation and queues. These need no kernel compiler."""
