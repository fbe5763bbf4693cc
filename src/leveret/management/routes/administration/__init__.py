"""Routes for users, virtual hosts, policies and parameters, and for exports and backups."""
