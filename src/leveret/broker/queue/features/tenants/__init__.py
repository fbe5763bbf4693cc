"""Fair delivery (`x-fair-by`): the values of a header, called tenants, take turns.

Start at `fair_delivery.py`.
"""
