"""Conditions on a message's fields: SQL filters, JMS selectors and property filters.

Start at `filter.py`. `parser.py` turns text into the tree of `expression.py`, which reads a message
through `fields.py`. A property filter is translated to SQL, so all kinds share one evaluator.
"""
