"""The HTTP API, the metrics and the web console.

`service` takes a request through `http` to its handler in `routes`, which is given a `Call` from
`handling` and answers with `views`. The other folders are what some of the routes share.
"""
