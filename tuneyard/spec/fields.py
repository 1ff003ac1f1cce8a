"""Field types that several settings models share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidatorFunctionWrapHandler, WrapValidator

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
lower_case = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _fits_a_header(key: SecretStr | None) -> SecretStr | None:
    text = key.get_secret_value().strip() if key else ""
    if len(text) > 4096 or not (text.isascii() and text.isprintable()):
        raise ValueError("A key is at most 4,096 printable ASCII characters. Copy it again")
    return SecretStr(text) if text else None


ApiKey = Annotated[SecretStr | None, AfterValidator(_fits_a_header)]


def one_message(message: str) -> WrapValidator:
    """Gives a union one error message, where pydantic would report a failure for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(message) from None

    return WrapValidator(validate)
