"""Programs in files. docs/file-format.md describes the format.

archive        the ZIP file: writing it in one step, and checking it
records        executables as rows of JSON
compatibility  which devices can run what a file holds
"""
