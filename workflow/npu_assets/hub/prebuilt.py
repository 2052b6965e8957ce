"""The download step: an archive of binaries that Qualcomm publishes."""

import re
from itertools import product
from pathlib import Path

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.base.tools import run_tool
from npu_assets.config.chips import all_chips
from npu_assets.fetch.environments import python_of, variables_for
from npu_assets.fetch.transfer import download
from npu_assets.hub.checksums import record_checksum
from npu_assets.hub.delivery import check_archive
from npu_assets.hub.request import Asset

_TIMEOUT_SECONDS = 300


def find_url(asset: Asset, environment: Path) -> str:
    """Ask Qualcomm's own tool, which reads the release's manifests, where the archive is."""
    tool = python_of(environment).with_name("qai-hub-models")
    refusals = []
    same_npu = (c.hub_chipsets for c in all_chips() if c.hub_chipset == asset.chipset)
    for chipset, runtime in product(next(same_npu, [asset.chipset]), asset.runtimes):
        choice = ["-r", runtime, "-p", "w4a16", "-c", chipset, "-v", asset.release]
        done = run_tool(
            [tool, "fetch", asset.hub_model, *choice, "--url-only"],
            f"Delete {environment}, and run again.",
            env=variables_for(environment) | {"PYTHONUTF8": "1"},
            timeout=_TIMEOUT_SECONDS,
        )
        if done.status is None or "Traceback" in done.output:
            raise BuildError(
                "Cannot read Qualcomm's list of published models. Check the network, or get the"
                " archive by hand and use `source: binaries`."
            )
        if not done.status and (urls := re.findall(r"^https?://\S+$", done.output, re.M)):
            return str(urls[-1])
        refusals.append(done.output.strip().partition("\n")[0])
    raise BuildError(
        f"Qualcomm publishes no w4a16 binaries of {asset.hub_model} for {asset.chipset} in release"
        f" {asset.release}. qai-hub-models said: {refusals[0]}\nCorrect `hub_model`, `chip` or"
        f" `hub_release`; `{tool} fetch {asset.hub_model} -i` lists what there is. `source: local`"
        " builds for any chip."
    )


def fetch(*, asset: Asset, environment: Path, work: Path, output: Path) -> None:
    """Download a published archive, check it, and hold it to its recorded checksum."""
    archive = download(find_url(asset, environment), work)
    try:
        check_archive(archive, asset.name)  # so that a damaged first copy is never put on record
        sha256 = files.sha256(archive)
        record_checksum(asset.name, sha256)
    except BuildError:
        archive.unlink()
        raise
    output.mkdir()
    archive.rename(output / asset.ARCHIVE)
    files.write_json(output / asset.RECEIPT, {"sha256": sha256})
