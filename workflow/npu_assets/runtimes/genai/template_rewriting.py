"""A chat template is rewritten so that GenAI's engine reads it as Jinja reads the original."""

import re
from collections.abc import Callable, Container, Iterator, Mapping

from jinja2 import nodes

from npu_assets.runtimes.genai.template_prelude import (
    AFFIX_METHODS,
    CASE_METHODS,
    quote,
    write_prelude,
)
from npu_assets.text.chat_template import ENVIRONMENT, without_generation_tags

Token = tuple[str, str]

# Unless a template mentions this, GenAI flattens each tool and drops which parameters it requires.
_KEEP_TOOLS = "{#- tool.function -#}"
_OPENING, _CLOSING = "([{", ")]}"
_KEYWORDS = {"and", "or", "not", "if", "else", "in", "is", "elif", "for", "set"}
_WITHIN_CONCATENATION = {".", "|", "~", "*", "/", "//", "%", "**"}
_WITHIN_OPERAND = _WITHIN_CONCATENATION | {"+", "-"}
_LOOSER_THAN_CONCATENATION = {"==", "!=", "<", "<=", ">", ">=", "in", "not", "and"}
_STRIPPED_SIDES = {"strip": "true, true", "lstrip": "true, false", "rstrip": "false, true"}
_JSON_OPTIONS = ("ensure_ascii", "indent", "separators", "sort_keys")


def _find_group_end(tokens: list[Token], at: int, step: int) -> int:
    """Return the index of the bracket that answers the one at `at`."""
    depth = 0
    while True:
        if tokens[at][0] == "operator":
            if tokens[at][1] in _OPENING:
                depth += 1
            elif tokens[at][1] in _CLOSING:
                depth -= 1
        if not depth:
            return at
        at += step


def _measure_operand(
    tokens: list[Token], at: int, step: int, within: Container[str] = _WITHIN_OPERAND
) -> int:
    """Count the tokens from `at` on, in either direction, that the operators `within` join."""
    first = at
    while 0 <= at < len(tokens):
        kind, text = tokens[at]
        if kind == "name" and text in _KEYWORDS and tokens[at - 1][1] != ".":
            break
        if kind == "operator" and text in (_OPENING if step > 0 else _CLOSING):
            at = _find_group_end(tokens, at, step)
        elif kind == "operator" and text not in within:
            break
        at += step
    return abs(at - first)


def _join_tokens(tokens: list[Token]) -> str:
    text, before = "", "("
    for _, word in tokens:
        is_call = word in ("(", "[") and before not in _KEYWORDS and re.search(r"[\w)\]]$", before)
        is_close = is_call or before in (*".([:",) or word in (*".,)]:",)
        text, before = text + ("" if is_close else " ") + word, word
    return text


def _lex(expression: str) -> list[Token]:
    lexed = ENVIRONMENT.lex(f"{{{{ {expression} }}}}")
    return [(kind, text) for _, kind, text in lexed if kind != "whitespace"][1:-1]


def _rewrite_replace_calls(tokens: list[Token]) -> list[Token]:
    """GenAI's strings have no `replace`. Splitting and joining does the same."""
    for at in range(len(tokens)):
        match [text if kind == "operator" else (kind, text) for kind, text in tokens[at : at + 7]]:
            case [".", ("name", "replace"), "(", ("string", old), ",", (_, new), ")"] if old[2:]:
                first = at - _measure_operand(tokens, at - 1, -1, ".")
                joined = f"({_join_tokens(tokens[first:at])}.split({old}) | join({new}))"
                rest = tokens[at + 7 :]
                return _rewrite_replace_calls([*tokens[:first], *_lex(joined), *rest])
    return tokens


def _rewrite_limited_splits(tokens: list[Token]) -> list[Token]:
    """GenAI's `split` takes no limit, so the pieces past that are joined again."""
    for at in range(len(tokens)):
        match [text if kind == "operator" else (kind, text) for kind, text in tokens[at : at + 7]]:
            case [".", ("name", "split"), "(", (_, separator), ",", ("integer", limit), ")"]:
                first = at - _measure_operand(tokens, at - 1, -1, ".")
                pieces = f"{_join_tokens(tokens[first:at])}.split({separator})"
                last = f"[{pieces}[{limit}:] | join({separator})]"
                whole = f"({pieces}[:{limit}] + ({last} if ({pieces} | length) > {limit} else []))"
                return _rewrite_limited_splits([*tokens[:first], *_lex(whole), *tokens[at + 7 :]])
    return tokens


def _bracket_concatenations(tokens: list[Token]) -> list[Token]:
    """GenAI reads `a ~ b == c` as `a ~ (b == c)`, and so too with `in` and `and`."""
    for at in (i for i, token in enumerate(tokens) if token == ("operator", "~")):
        first = at - _measure_operand(tokens, at - 1, -1, _WITHIN_CONCATENATION)
        end = at + _measure_operand(tokens, at, 1, _WITHIN_CONCATENATION)
        before = [text for _, text in tokens[:first]]
        if before[-1:] in (["-"], ["is"]) or before[-2:] == ["is", "not"]:
            continue  # a sign or a test binds tighter still, so a bracket here would split it
        if end < len(tokens) and tokens[end][1] in _LOOSER_THAN_CONCATENATION:
            bracketed = [("operator", "("), *tokens[first:end], ("operator", ")")]
            return _bracket_concatenations([*tokens[:first], *bracketed, *tokens[end:]])
    return tokens


def _rewrite_in_operators(tokens: list[Token]) -> list[Token]:
    """Rewrite each `a in b`, which in GenAI is false for any string b."""
    loop = tokens.index(("name", "in")) if tokens[:1] == [("name", "for")] else -1
    for at in reversed(
        [i for i, token in enumerate(tokens) if token == ("name", "in") and i > loop]
    ):
        if tokens[at : at + 1] != [("name", "in")] or tokens[at + 1][1] in _OPENING[1:]:
            continue
        negated = tokens[at - 1] == ("name", "not")
        operator = at - 1 if negated else at
        first = operator - _measure_operand(tokens, operator - 1, -1)
        end = at + 1 + _measure_operand(tokens, at + 1, 1)
        sought, among = _join_tokens(tokens[first:operator]), _join_tokens(tokens[at + 1 : end])
        if sought and among:
            within = f"(({sought}) == '' or (({among}).split({sought}) | length) > 1)"
            either = f"({within} if ({among}) is string else (({sought}) in ({among})))"
            tokens = [
                *tokens[:first],
                ("done", f"(not {either})" if negated else either),
                *tokens[end:],
            ]
    return tokens


def _make_macro_call(
    tokens: list[Token], first: int, at: int, macro: str, fixed: str
) -> list[Token]:
    """Turn `operand.name(…)` or `operand | name(…)` into `macro(operand, fixed, …)`.

    The operand starts at `first`, and the dot or bar is at `at`.
    """
    arguments = [*tokens[first:at], *([("operator", ","), ("done", fixed)] if fixed else [])]
    if tokens[at + 3][1] != ")":
        arguments.append(("operator", ","))
    end = _find_group_end(tokens, at + 2, 1) + 1
    call = [("name", macro), ("operator", "("), *arguments, *tokens[at + 3 : end]]
    if tokens[end : end + 1] in ([("operator", ".")], [("operator", "[")]):
        call = [("operator", "("), *call, ("operator", ")")]  # GenAI cannot go on from a bare call
    return [*tokens[:first], *call, *tokens[end:]]


def _rename_json_options(tokens: list[Token], opening: int) -> list[Token]:
    """In GenAI a macro's parameter outlives the call, so `indent` would hide the filter."""
    renamed = list(tokens)
    for at in range(opening, _find_group_end(tokens, opening, 1)):
        if tokens[at][1] in _JSON_OPTIONS and tokens[at + 1][1] == "=":
            renamed[at] = ("name", f"json_{tokens[at][1]}")
    return renamed


def _insert_macro_calls(tokens: list[Token]) -> list[Token]:
    """Send the methods of strings, and `tojson` with arguments, to the prelude's macros."""
    for at in range(1, len(tokens) - 3):
        mark, name, bracket, argument = (text for _, text in tokens[at : at + 4])
        if (mark, bracket) == (".", "(") and name in _STRIPPED_SIDES:
            first = at - _measure_operand(tokens, at - 1, -1, ".")
            sides = _STRIPPED_SIDES[name]
            return _insert_macro_calls(_make_macro_call(tokens, first, at, "strip_text", sides))
        if (mark, bracket) == (".", "(") and name in (*CASE_METHODS, *AFFIX_METHODS):
            first = at - _measure_operand(tokens, at - 1, -1, ".")
            return _insert_macro_calls(_make_macro_call(tokens, first, at, f"{name}_text", ""))
        if (mark, name, bracket) == ("|", "tojson", "(") and argument != ")":
            first = at - _measure_operand(tokens, at - 1, -1, ".|")
            renamed = _rename_json_options(tokens, at + 2)
            return _insert_macro_calls(_make_macro_call(renamed, first, at, "to_json", ""))
    return tokens


def _requote(literal: str) -> str:
    """GenAI knows few escapes: it reads \\u00e9 as u00e9."""
    [constant] = ENVIRONMENT.parse(f"{{{{ {literal} }}}}").find_all(nodes.Const)
    return quote(constant.value)


def _mend_tag(tokens: list[Token]) -> list[Token]:
    tokens = _bracket_concatenations(tokens)
    tokens = _insert_macro_calls(_rewrite_replace_calls(_rewrite_limited_splits(tokens)))
    return _rewrite_in_operators(tokens)


def _split_template(template: str, mend: Callable[[list[Token]], list[Token]]) -> Iterator[str]:
    """Text becomes literals, since GenAI trims no whitespace around tags as Jinja is told to."""
    inside: list[Token] = []
    for _, kind, text in ENVIRONMENT.lex(template):
        if kind == "data" and text:
            yield f"{{{{- {quote(text)} -}}}}"
        elif kind in ("block_end", "variable_end"):
            tag = _join_tokens(mend(inside))
            yield f"{{%- {tag} -%}}" if kind == "block_end" else f"{{{{- {tag} -}}}}"
            inside = []
        elif kind == "string":
            inside.append((kind, _requote(text)))
        elif kind in ("name", "integer", "float", "operator"):
            inside.append((kind, text))


def needs_prelude(template: str, tokens: Mapping[str, str]) -> bool:
    """Tell whether the template uses a variable or function that GenAI lacks or gets wrong."""
    body = "".join(_split_template(without_generation_tags(template), _mend_tag))
    return bool(write_prelude(body, tokens))


def rewrite_template(template: str, tokens: Mapping[str, str]) -> str:
    """Rewrite a template for GenAI. `tokens` are the special tokens that it gets by name."""
    body = "\n".join(_split_template(without_generation_tags(template), _mend_tag))
    prelude = _split_template(write_prelude(body, tokens), list)
    return "\n".join([_KEEP_TOOLS, *prelude, body])


def make_plain_template(opening: str) -> str:
    """Return a template for a model with none: the messages' text, after any BOS."""
    return f"{{{{ {quote(opening)} }}}}{{{{ messages | map(attribute='content') | join('\\n') }}}}"
