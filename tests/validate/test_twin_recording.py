import pytest

from npu_assets.text.tokenizer import Tokenizer
from npu_assets.validate import twin_recording
from npu_runner.scoring.logits import TwinRecording


@pytest.mark.parametrize("reply", ["Paris", "Many visitors guess Lyon, which is large and old."])
def test_the_prompt_keeps_its_first_token_and_every_row_of_the_reply_is_judged(
    built, reply, tmp_path, monkeypatch
):
    monkeypatch.setattr(twin_recording, "_REPLY", reply)
    twin = built / "twins/toy"
    twin_recording.record(twin=twin, checkpoint=built / "toy", output=tmp_path / "recorded")
    recorded, tokenizer = TwinRecording.read(tmp_path / "recorded"), Tokenizer(twin)
    assert recorded.prompt[0] == tokenizer.ask("Hello.")[0]
    predicted = recorded.prompt[recorded.first_judged + 1 :]
    assert predicted == tokenizer.encode(reply)[1 - len(recorded.prompt) :]
