"""Conversations with forced tokens, played alike in GenAI and in Genie."""

from npu_assets.runtimes.genai.loading import load_model
from npu_runner.sessions import genie

EOS = 1


def _play(session, conversations, end_turn):
    rows = []
    for turns in conversations:
        session.reset()
        for number, (prompt, reply) in enumerate(turns):
            session.append([*end_turn, *prompt] if number else prompt)
            rows.append(session.force_reply(reply))
    return rows


def play_in_genai(folder, conversations):
    """The logits of each (prompt, reply) of each conversation. A reset lies between those."""
    return _play(load_model(folder).start(), conversations, [EOS])


def play_in_genie(folder, conversations):
    """The same in Genie, which feeds the EOS between turns itself."""
    session = genie.GenieSession(folder, genie.read_config(folder, emulator=True), forcing=True)
    return _play(session, conversations, [])


def list_transcripts(conversations):
    """Yield all tokens up to the end of each turn, and the positions whose logits it gives."""
    for turns in conversations:
        tokens = []
        for prompt, reply in turns:
            tokens = [*tokens, *prompt, *reply]
            yield tokens, range(len(tokens) - len(reply) - 1, len(tokens))
            tokens = [*tokens, EOS]
