def test_logins_are_counted_until_reset(api):
    path = f"auth/attempts/{api.get('overview')['node']}"
    api.delete(path)
    assert {row["protocol"]: row["auth_attempts"] for row in api.get(path)}["http"] == 1
