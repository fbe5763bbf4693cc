"""What operators can do with messages beyond the protocols: browse, move, trace and diagnose."""
