def test_logins_are_counted_until_reset(api):
    path = f"auth/attempts/{api.get('overview')['node']}"
    api.delete(path)
    assert {each["protocol"]: each["auth_attempts"] for each in api.get(path)}["http"] == 1
