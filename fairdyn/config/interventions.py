"""The `[[interventions]]` tables of a job, and their one-line form on the command line."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fairdyn.config.schema import Count, Section, Text, as_list

type Method = Literal["hard_debias", "inlp", "leace"]
type WordLists = dict[str, list[str]]

_SETTINGS_BY_METHOD: dict[Method, tuple[str, ...]] = {
    "hard_debias": ("directions", "equalize"),
    "inlp": ("directions", "examples"),
    "leace": ("shrinkage", "examples"),
}
_STRENGTH_SETTINGS = ("directions", "shrinkage")

Fraction = Annotated[float, Field(ge=0, le=1)]


class Intervention(Section):
    """A debiasing method to fit on every checkpoint. A list of strengths gives one variant for each value.

    Attributes:
        name: The method.
        directions: The number of directions that `inlp` or `hard_debias` removes.
        shrinkage: The weight of the isotropic term in the covariance of `leace`.
        equalize: Whether `hard_debias` equalizes the listed pairs.
        examples: The maximum number of fit examples for each class, for `inlp` and `leace`.
        attribute: The name of the attribute in labels. Without `words`, it must be `gender`.
        words: The words of each class of the attribute, or the path of a TOML file that holds them.
    """

    name: Method
    directions: Annotated[list[Count], BeforeValidator(as_list), Field(min_length=1)] | None = None
    shrinkage: Annotated[list[Fraction], BeforeValidator(as_list), Field(min_length=1)] | None = None
    equalize: bool | None = None
    examples: Count | None = None
    attribute: Text | None = None
    words: WordLists | Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_inline_settings(cls, value: object) -> object:
        """Expand `METHOD:KEY=VALUE:KEY=VALUE`, given as the whole entry or as its `name`."""
        table = {"name": value} if isinstance(value, str) else value
        if not isinstance(table, dict) or not isinstance(table.get("name"), str):
            return value
        method, *assignments = table["name"].split(":")
        settings: dict[str, object] = {}
        for assignment in assignments:
            key, _, text = (part.strip() for part in assignment.partition("="))
            if not key or not text:
                raise ValueError("settings must have the form METHOD:KEY=VALUE, as in inlp:directions=1,3,10")
            settings[key] = text.split(",") if key in _STRENGTH_SETTINGS else text
        return table | settings | {"name": method.strip().lower().replace("-", "_")}

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        supported = _SETTINGS_BY_METHOD[self.name]
        for key in ("directions", "shrinkage", "equalize", "examples"):
            if getattr(self, key) is not None and key not in supported:
                raise ValueError(f"{self.name} has no setting {key}; its settings are {' and '.join(supported)}")
        if self.words is None and self.attribute not in (None, "gender"):
            raise ValueError(f"attribute {self.attribute!r} needs words, as a table or as the path of a TOML file")
        return self


Interventions = Annotated[list[Intervention], BeforeValidator(as_list)]
