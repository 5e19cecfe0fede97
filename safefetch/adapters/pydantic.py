"""`SafeUrl`: `check_url(resolve=False)` as a pydantic annotation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from safefetch.errors import Blocked, needs_extra
from safefetch.fetch.check import check_url
from safefetch.rules.policy import Policy
from safefetch.rules.url import parse_url

with needs_extra("pydantic"):
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema, PydanticCustomError, core_schema


@dataclass(frozen=True)
class SafeUrl:
    """Marks a field as a URL that the policy allows: `Annotated[str, SafeUrl(policy)]`.

    It makes no lookup, so it never blocks an event loop; what a name points at is judged when the
    URL is fetched. A string is replaced by its canonical form. A refusal is a validation error of
    type `url_not_allowed`, whose message is the refusal's `public_message`.

    Args:
        policy: Where the URL may lead. The default is any public host.

    Raises:
        TypeError: `policy` is not a `Policy`.
    """

    policy: Policy | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.policy, Policy | None):
            raise TypeError(f"policy must be a Policy, not {type(self.policy).__name__}")

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._validate, handler(source))

    def _validate(self, value: object) -> object:
        if value is None:  # the field's own type has allowed it
            return None
        try:
            target = check_url(str(value), policy=self.policy, resolve=False)
        except Blocked as refusal:
            raise PydanticCustomError("url_not_allowed", refusal.public_message) from None
        if not isinstance(value, str):  # such as HttpUrl, which is canonical already
            return value
        userinfo = parse_url(value).userinfo
        return target.url.replace("://", f"://{userinfo}@", 1) if userinfo else target.url
