"""Routes for health checks. Each answers 200, or 503 with the reason."""

from leveret.management.http.routing import Routes
from leveret.management.routes.operations.checks import conditions, listeners, queues

routes = Routes([*conditions.routes, *listeners.routes, *queues.routes])
