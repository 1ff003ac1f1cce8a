import pytest

from tuneyard.common.errors import UserError
from tuneyard.platform.sso.config import Rule, read_passwords, read_single_sign_on

SOUND = {"TUNEYARD_OIDC_ISSUER": "https://login.example.com/main/", "TUNEYARD_OIDC_CLIENT_ID": "tuneyard"}


def test_rules_are_read_as_people_type_them():
    rules = " /ml/leads = Speech: EU : owner;cn=ml,ou=groups=Default:member\nurn:x:ops=site-admin;"

    config = read_single_sign_on(SOUND | {"TUNEYARD_OIDC_GROUPS": rules, "TUNEYARD_OIDC_CLIENT_SECRET": "hush"})

    assert config.rules == [
        Rule("/ml/leads", "Speech: EU", "owner"),
        Rule("cn=ml,ou=groups", "Default", "member"),
        Rule("urn:x:ops", None, None),
    ]
    assert (config.issuer, "hush" in repr(config)) == ("https://login.example.com/main", False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("GROUPS", rule) for rule in ("ml=Default", "ml=Default:admin", "a=A:owner,b=B:member", "=A:owner")),
        *(("ISSUER", url) for url in ("http://login.example.com", "login.example.com", "https://[", "")),
        ("CLIENT_ID", ""),
    ],
)
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(UserError, match=f"TUNEYARD_OIDC_{name}"):
        read_single_sign_on(SOUND | {f"TUNEYARD_OIDC_{name}": value})


def test_passwords_can_be_off_only_beside_a_provider():
    config = read_single_sign_on(SOUND)

    assert [read_passwords(word, config) for word in ("", "on", "Off")] == [True, True, False]
    with pytest.raises(UserError, match="nobody could sign in"):
        read_passwords("off", None)
    with pytest.raises(UserError, match="on or off"):
        read_passwords("never", config)
