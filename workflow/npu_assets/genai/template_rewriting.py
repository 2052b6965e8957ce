"""A chat template in words that GenAI's engine reads as Jinja reads the original."""

import re
from collections.abc import Iterator

from npu_assets.llm.chat_template import ENVIRONMENT, without_generation_tags

Token = tuple[str, str]

# Unless a template mentions this, GenAI flattens each tool and drops which parameters it requires.
_KEEP_TOOLS = "{#- tool.function -#}"
_OPENING, _CLOSING = "([{", ")]}"
_KEYWORDS = {"and", "or", "not", "if", "else", "in", "is", "elif", "for", "set"}


def _literal(text: str) -> str:
    return '"' + re.sub(r'[\\"]', r"\\\g<0>", text).replace("\n", "\\n") + '"'


def _group_end(tokens: list[Token], at: int, step: int) -> int:
    """The index of the bracket that answers the one at `at`."""
    depth = 0
    while True:
        if tokens[at][0] == "operator":
            depth += (tokens[at][1] in _OPENING) - (tokens[at][1] in _CLOSING)
        if not depth:
            return at
        at += step


def _operand_length(tokens: list[Token], at: int, step: int, within: str = ".|+-~*") -> int:
    """How many tokens from `at` on, forwards or backwards, the operators `within` hold together."""
    first = at
    while 0 <= at < len(tokens):
        kind, text = tokens[at]
        if kind == "name" and text in _KEYWORDS and tokens[at - 1][1] != ".":
            break
        if kind == "operator" and text in (_OPENING if step > 0 else _CLOSING):
            at = _group_end(tokens, at, step)
        elif kind == "operator" and text not in within:
            break
        at += step
    return abs(at - first)


def _text(tokens: list[Token]) -> str:
    text, before = "", "("
    for _, word in tokens:
        is_call = word in ("(", "[") and before not in _KEYWORDS and re.search(r"[\w)\]]$", before)
        is_close = is_call or before in (*".([:",) or word in (*".,)]:",)
        text, before = text + ("" if is_close else " ") + word, word
    return text


def _replacements_spelled_out(tokens: list[Token]) -> list[Token]:
    """GenAI's strings have no `replace`. Splitting and joining does the same."""
    for at in range(len(tokens)):
        match [text if kind == "operator" else (kind, text) for kind, text in tokens[at : at + 7]]:
            case [".", ("name", "replace"), "(", ("string", old), ",", (_, new), ")"] if old[2:]:
                first = at - _operand_length(tokens, at - 1, -1, ".")
                joined = f"({_text(tokens[first:at])}.split({old}) | join({new}))"
                rest = tokens[at + 7 :]
                return _replacements_spelled_out([*tokens[:first], ("done", joined), *rest])
    return tokens


def _searches_spelled_out(tokens: list[Token]) -> list[Token]:
    """In GenAI, `a in b` is false for any string b."""
    loop = tokens.index(("name", "in")) if tokens[:1] == [("name", "for")] else -1
    for at in reversed(
        [i for i, token in enumerate(tokens) if token == ("name", "in") and i > loop]
    ):
        if tokens[at : at + 1] != [("name", "in")] or tokens[at + 1][1] in _OPENING[1:]:
            continue
        negated = tokens[at - 1] == ("name", "not")
        first = at - negated - _operand_length(tokens, at - negated - 1, -1)
        end = at + 1 + _operand_length(tokens, at + 1, 1)
        sought, among = _text(tokens[first : at - negated]), _text(tokens[at + 1 : end])
        if sought and among:
            within = f"(({sought}) == '' or (({among}).split({sought}) | length) > 1)"
            either = f"({within} if ({among}) is string else (({sought}) in ({among})))"
            tokens = [
                *tokens[:first],
                ("done", f"(not {either})" if negated else either),
                *tokens[end:],
            ]
    return tokens


def _pieces(template: str) -> Iterator[str]:
    """Text becomes literals, since GenAI trims no whitespace around tags as Jinja is told to."""
    inside: list[Token] = []
    for _, kind, text in ENVIRONMENT.lex(template):
        if kind == "data":
            yield f"{{{{- {_literal(text)} -}}}}" if text else ""
        elif kind in ("block_end", "variable_end"):
            tag = _text(_searches_spelled_out(_replacements_spelled_out(inside)))
            yield f"{{%- {tag} -%}}" if kind == "block_end" else f"{{{{- {tag} -}}}}"
            inside = []
        elif kind in ("name", "string", "integer", "float", "operator"):
            inside.append((kind, text))


def rewritten(template: str) -> str:
    pieces = filter(None, _pieces(without_generation_tags(template)))
    return "\n".join([_KEEP_TOOLS, *pieces])


def plain_template(opening: str) -> str:
    """For a model with no template: the messages' text, after the BOS if it wants one."""
    return (
        f"{{{{ {_literal(opening)} }}}}{{{{ messages | map(attribute='content') | join('\\n') }}}}"
    )
