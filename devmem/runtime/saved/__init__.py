"""Programs in files. docs/file-format.md describes the format.

loading        `devmem.load`, and the program that it gives
content        what a file holds, as plain data
archive        reads and checks the ZIP file
writing        writes it
records        executables as rows of JSON
compatibility  which devices can run what a file holds
c_export       an object file, a header and weights, for C
"""
