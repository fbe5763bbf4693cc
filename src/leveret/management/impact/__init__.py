"""Works out what a destructive request would remove, for its dry run and for `at_most`.

A route passes `execution.execute` a function that fills in an `analysis.ImpactAnalysis`, usually
through `removal`, `policies` or `components`. `counting` counts the messages on every node, and
`report` has the types of the answer.
"""
