"""A constraint is what a reply must be. Decoding never chooses a token that would break it."""

from typing import Literal, NamedTuple


class Constraint(NamedTuple):
    """This is a constraint in the form that GenAI takes."""

    kind: Literal["json_schema", "regex", "lark_grammar"]
    grammar: str
