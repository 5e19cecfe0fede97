"""One element's declared values, with `var()` filled in."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy

from safefetch.reader.css.properties import GLOBAL_WORDS, NONE, Declaration, expand, has_variable
from safefetch.reader.css.values import Scale, Value, length, significant, word

# Variables that each use the one before twice would otherwise grow without end.
_MAX_SUBSTITUTIONS = 200
_UNSET = [copy(NONE[0])]
_UNSET[0].value = _UNSET[0].lower_value = "unset"


class Variables:
    """Custom properties. They chain to the parent's, since copying those would be quadratic."""

    def __init__(self, own: dict[str, Value], parent: Variables | None = None) -> None:
        self._own = own
        self._parent = parent
        self._owners: dict[str, Variables | None] = {}

    def owner(self, name: str) -> Variables | None:
        """The nearest scope that sets `name`."""
        scope: Variables | None = self
        while scope is not None and name not in scope._own:
            scope = scope._owners.get(name, scope._parent)
        self._owners[name] = scope
        return scope

    def substitute(self, value: Value, allowance: list[int]) -> Value | None:
        """`value` without `var()`, or `None` if a variable in it has no value."""
        result = []
        for token in value:
            part: Value | None = [token]
            if token.type == "function" and token.lower_name == "var":
                part = self._look_up(significant(token.arguments), allowance)
            elif has_variable([token]):
                field = "arguments" if token.type == "function" else "content"
                if (inner := self.substitute(getattr(token, field), allowance)) is None:
                    return None
                part = [copy(token)]
                setattr(part[0], field, inner)
            if part is None:
                return None
            result += list(part)
        return result

    def _look_up(self, arguments: Value, allowance: list[int]) -> Value | None:
        allowance[0] -= 1
        if allowance[0] < 0 or not arguments or arguments[0].type != "ident":
            return None
        name = arguments[0].value
        value = (
            owner.substitute(owner._own[name], allowance) if (owner := self.owner(name)) else None
        )
        if value is None and len(arguments) > 1:
            return self.substitute(arguments[2:], allowance)
        return value


class Style:
    """The values that won the cascade on one element, by longhand."""

    def __init__(self, declared: Mapping[str, Declaration], inherited: Variables) -> None:
        own = {name: each.value for name, each in declared.items() if name.startswith("--")}
        self.variables = Variables(own, inherited) if own else inherited
        self.values: dict[str, Value] = {}
        # Set from a variable that the page does not define, so perhaps by a linked sheet.
        self.unresolved: set[str] = set()
        for name, declaration in declared.items():
            if declaration.shorthand:
                value = self.variables.substitute(declaration.value, [_MAX_SUBSTITUTIONS])
                if value is None:
                    self.unresolved.add(name)
                self.values[name] = expand(declaration.shorthand, value or []).get(name, _UNSET)
            elif name not in own:
                self.values[name] = declaration.value

    def get(self, name: str) -> Value:
        """The value, or nothing where it is not set or is a keyword such as `inherit`."""
        value = self.values.get(name)
        if not value or (value[0].type == "ident" and value[0].lower_value in GLOBAL_WORDS):
            return ()
        return value

    def keyword(self, name: str) -> str:
        """The value's first token if that is a word, or else nothing."""
        value = self.values.get(name)
        return word(value[0]) if value else ""

    def has(self, name: str) -> bool:
        """Whether it is set to something that has an effect."""
        return bool(self.get(name)) and self.keyword(name) not in ("none", "normal")

    def length(self, name: str, scale: Scale) -> float | None:
        """The value in pixels, or `None` if it is not set or takes a layout to know."""
        value = name in self.values and self.get(name)
        return length(value[0], scale) if value else None
