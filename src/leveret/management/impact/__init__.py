"""Works out what a destructive request would remove, for its dry run and for `at_most`.

A route hands `acting.carry_out` a function that fills a `survey.Survey`, usually through `removal`,
`policies`, `imports` or `components`. `census` counts the messages on every node, and `report` has
the types of the answer.
"""
