"""The export and adopt steps: from AI Hub's jobs to a folder of context binaries."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from qai_hub import CompileJob, LinkJob, SourceModelType

from npu_assets.base import files, progress
from npu_assets.base.errors import BuildError
from npu_assets.config.hub_models import hub_models
from npu_assets.fetch.environments import python_of, variables_for
from npu_assets.hub import preflight
from npu_assets.hub.client import Hub
from npu_assets.hub.exporter import run_exporter
from npu_assets.hub.journal import JOURNALS, Journal
from npu_assets.hub.request import Request
from npu_assets.hub.resume import SubmittedExport


def _load_submitted(hub: Hub, journal: Journal, contexts: Collection[int] = ()) -> SubmittedExport:
    try:
        return SubmittedExport(hub, journal, contexts)
    except BuildError as error:
        if "could not be found" not in str(error):
            raise
        raise BuildError(
            f"{error} Use the account that submitted it, or delete {journal.path} to start afresh."
        ) from error


def _export_afresh(
    request: Request, environment: Path | None, scratch: Path, journal: Journal
) -> tuple[Path, str | None]:
    """Run the exporter from the start. Return its output folder, and its failure if any."""
    files.remove(scratch)
    (scratch / "tmp").mkdir(parents=True)
    journal.clear()
    command, variables = list(request.exporter), dict(os.environ)
    if environment:
        command = [str(python_of(environment).with_name("qai-hub-models")), "export"]
        variables = variables_for(environment)
    progress.say(f"  exporting {request.hub_model}; this can take hours, and a rerun resumes it")
    folder = scratch.absolute() / "export"
    command += request.arguments(folder)
    return folder, run_exporter(command, variables, scratch / "tmp", journal)


def export(
    *, request: Request, environment: Path | None, waived: list[str], work: Path, output: Path
) -> None:
    """Take up the journalled jobs if they are a whole export; otherwise run the exporter."""
    hub, journal = Hub(), Journal(request.journal)
    submitted = _load_submitted(hub, journal, request.contexts)
    if submitted.is_whole:
        progress.say(f"  taking up the jobs in {journal.path}; delete it to export afresh")
    else:
        if journal.path.exists():
            progress.say(
                f"  the last run submitted {submitted}, which is too little to resume from;"
                " exporting again"
            )
        model = hub_models().get(request.hub_model)
        files.remove(work / "exporter")
        preflight.refuse(request.hub_model, preflight.find_host_problems(model, waived))
        files.remove(work / "binaries")
        folder, failure = _export_afresh(request, environment, work / "exporter", journal)
        if not failure and any(folder.rglob("*.bin")):
            folder.rename(output)
            return
        failure = failure or "The exporter wrote no context binary."
        submitted = _load_submitted(hub, journal, request.contexts)
        if not submitted.is_whole:
            raise BuildError(
                f"{failure}\nIt had submitted {submitted}, which is too little to resume from, so"
                f" the next run exports again. {preflight.WITHOUT_AI_HUB}"
            )
        progress.say(f"  {failure.splitlines()[0]} Its jobs are on AI Hub; going on with them.")
    files.remove(work / "exporter")
    submitted.finish(work / "binaries")
    (work / "binaries").rename(output)


def adopt(*, job_ids: list[str], work: Path, output: Path) -> None:
    """Download what the user's jobs made, first linking it if they are compile jobs."""
    hub, folder = Hub(), work / "binaries"
    jobs = [hub.find_job(job_id) for job_id in job_ids]
    if strays := [job.job_id for job in jobs if not isinstance(job, CompileJob | LinkJob)]:
        raise BuildError(f"{strays[0]} is no link or compile job. Take it out of hub_jobs.")
    jobs = hub.wait(jobs)
    linked = [
        j for j in jobs if hub.find_target_model(j).model_type == SourceModelType.QNN_CONTEXT_BINARY
    ]
    for job in linked:
        place = re.search(r"part_?(\d+_of_\d+)", job.name)
        alone = place and sum(place[0] in other.name for other in linked) == 1
        target = folder / (f"part{place[1]}.bin" if place and alone else f"{job.job_id}.bin")
        if not target.exists():
            hub.download(job, target)
    if not linked:
        journal = Journal(JOURNALS / f"adopted-{files.digest(job_ids)}.json")
        for job_id in job_ids:
            journal.note(job_id, job_id)
        submitted = _load_submitted(hub, journal)
        if not submitted.is_whole:
            raise BuildError(
                f"hub_jobs names no link job, and only {submitted} of an export. List its link"
                " jobs, or all its compile jobs."
            )
        submitted.finish(folder)
    folder.rename(output)
