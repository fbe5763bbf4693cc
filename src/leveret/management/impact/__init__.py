"""Works out what a destructive request would remove, for its dry run and for `at_most`.

A route hands `acting.execute` a function that fills a `analysis.ImpactAnalysis`, usually through `removal`,
`policies`, `imports` or `components`. `counter` counts the messages on every node, and `report` has
the types of the answer.
"""
