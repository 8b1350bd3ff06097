"""Reading and recording real log-probs.

    file → blocks of rows → one table → a row for each sequence → Rollouts

`formats` and `delimited` read a file into the tables of `columns`, and `fields` says which of its
fields plays which role. `sequences` lines the columns up. `reading` takes these steps in turn, and
`assembling` ends in the arrays of `rollouts`.
Servers' replies join that path in `replies` and `matching`.

`recording` makes `Rollouts` from models, which `models` loads and `sampling` runs.
"""
