"""The one path from an operator to a device, for eager calls and for programs.

`operator` is what operators are written with. `eager` and `program` turn their calls into a
`schedule` of launches. A program's calls are first traced, and rewritten by `passes`; its schedule
then goes through `shrinking`. `running` takes either kind to the driver, and `measuring` times it.
"""
