"""AMQP 1.0's type system and message format, and their conversion to and from `Message`.

Start at `decoder.py` and `encoder.py`. A `Message` has 0-9-1 properties whatever its origin, and
one that came in 1.0 also keeps its original sections (`kept.py`).

| Job | Modules |
| --- | --- |
| Values in place, without objects | `codes`, `reading`, `writing`, `fields` |
| Values as Python objects | `types`, `values` |
| A message's sections | `sections`, `splitter`, `data_sections`, `kept` |
| From 1.0 to 0-9-1 | `to_properties`, `to_headers` |
| From 0-9-1 to 1.0 | `from_properties`, `annotations` |
| Both directions | `field_values`, `deaths`, `names` |
"""
