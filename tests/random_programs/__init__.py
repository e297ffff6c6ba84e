"""Random tile programs, as source text, and their comparison with the reference evaluator in `tests/reference`.

`python -m random_programs --help`, with `tests` on the path, runs a campaign, or replays or shrinks one program.
"""
