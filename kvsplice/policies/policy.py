"""What a policy is."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import describe_mistakes
from kvsplice.user_code import fingerprint

if TYPE_CHECKING:
    from kvsplice.interventions.models.architecture import Architecture
    from kvsplice.policies.cache import Cache, Request, Served


class Policy(BaseModel, ABC):
    """A rule for which cached K/V a server keeps after an edit. Write your own as a subclass with a `serve`.

    Its parameters are its annotated fields, which are numbers, texts or booleans. They are given as a function's are,
    or after colons as in `window:8`.

    Attributes:
        name: what results call it. By default it is the class's name, in lower case with hyphens.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")
    name: ClassVar[str]

    def __init__(self, *values: Any, **named: Any) -> None:
        kind = type(self)
        parameters = [field for field in kind.model_fields if field != "name"]
        if len(values) > len(parameters):
            raise KvspliceError(f"The policy {kind.name} takes only these values: {', '.join(parameters) or 'none'}.")
        try:
            super().__init__(**dict(zip(parameters, values, strict=False)), **named)
        except ValidationError as error:
            raise KvspliceError(f"The policy {kind.name}: {describe_mistakes(error)}.") from None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()

    @abstractmethod
    def serve(self, cache: Cache, request: Request) -> Served:
        """The state from which the request is answered. It is not called for one that only adds to the cache."""

    def obstacle(self, model: Architecture) -> str:
        """Why it has no meaning on this model, if it has none."""
        return ""

    @property
    def label(self) -> str:
        """Its name and its parameters, under which its rows are stored."""
        return ":".join([self.name, *(str(value) for field, value in self if field != "name")])

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("kvsplice.")

    @property
    def rule(self) -> str:
        """What a folder records of how its rows came about. A built-in policy's name says that already."""
        return "" if self.is_built_in else fingerprint([type(self), self.__pydantic_private__])
