"""Graphs that derive a sliding window's mask need a Genie that keeps token i in slot i."""

from pathlib import Path

from npu_assets.base.errors import BuildError
from npu_assets.base.versions import parse_release
from npu_assets.llm.decoder_network import DecoderNetwork
from npu_assets.models.architecture import read_decoder

# After a reset, 2.49 and 2.50 can fill other slots. The text is then wrong, with no error.
_ORDERLY_RELEASES = ("2.48", "2.51")


def require_orderly_release(compiler: str) -> None:
    """Refuse a release of QAIRT whose Genie would run a sliding window wrongly."""
    if compiler not in _ORDERLY_RELEASES:
        raise BuildError(
            "The model's sliding window is shorter than the context, which is right only under the"
            f" Genie of QAIRT {' or '.join(_ORDERLY_RELEASES)}, and `qairt_version` is {compiler}."
        )


def list_required_releases(network: DecoderNetwork, checkpoint: Path, source: str) -> list[str]:
    """Return the only QAIRT releases whose Genie runs the network rightly, or none for any.

    Raises:
        BuildError: The release that compiled the network is not among them.
    """
    if source != "local" or not read_decoder(checkpoint).slides_within(network.context):
        return []
    compiler = ".".join(map(str, parse_release(network.build_id)[:2]))
    require_orderly_release(compiler)
    return list(_ORDERLY_RELEASES[_ORDERLY_RELEASES.index(compiler) :])
