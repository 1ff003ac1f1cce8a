"""Single sign-on by OpenID Connect. django-allauth speaks the protocol, and this decides who someone is."""
