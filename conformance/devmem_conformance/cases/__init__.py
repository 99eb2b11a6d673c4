"""The cases, as <level>/<area>.py. Modules whose names start with "_" hold none."""
