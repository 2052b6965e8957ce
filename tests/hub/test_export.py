"""The export and adopt steps, with the real client and the stand-in exporter."""

import sys
from pathlib import Path

import pytest

from npu_assets.base import files
from npu_assets.base.errors import BuildError
from npu_assets.flow.runner import call_step
from npu_assets.hub.journal import Journal
from npu_assets.hub.request import Request
from support.hub_service import TOKEN, Fault, id_of

WHOLE = {"part1_of_2.bin": b"first binary", "part2_of_2.bin": b"second binary"}


@pytest.fixture
def wanted(service, here):
    return Request(
        hub_model="toy",
        device="Snapdragon X Elite CRD",
        context_length=64,
        prompt_window=8,
        qairt_version="2.51",
        exporter=service.exporter,
    )


def run(function, **arguments):
    output = Path("build/export/result")
    files.remove(output)
    call_step(f"hub.export:{function}", arguments, output)
    return {path.name: path.read_bytes() for path in output.rglob("*.bin")}


def export(request):
    return run("export", request=request, environment=None, waived=[])


def failing(service, kind, part):
    """Fail the jobs of one part. Return the runner that does not."""
    sound = service.runners[kind]

    def runner(job):
        if part in job.name:
            raise RuntimeError("Graph is too large to serialize")
        sound(job)

    service.runners[kind] = runner
    return sound


def test_a_finished_export_is_downloaded_again_and_never_repeated(service, wanted, capfd):
    assert export(wanted) == WHOLE
    assert list(Journal(wanted.journal).record.jobs) == list(service.jobs)
    assert all("--qairt_version=2.51" in job.options for job in service.jobs.values())
    assert export(wanted) == WHOLE
    assert service.counts == (4, 2)
    assert TOKEN not in "".join(capfd.readouterr())


def test_jobs_are_journalled_though_the_users_client_is_quiet(service, wanted, tmp_path):
    service.environment(tmp_path, verbose=False)
    export(wanted)
    assert len(Journal(wanted.journal).record.jobs) == 6
    assert not any(TOKEN.encode() in path.read_bytes() for path in files.members(Path()))


@pytest.mark.parametrize("jobs", ["4", "5"])
def test_an_exporter_that_dies_after_submitting_is_finished_for(service, wanted, monkeypatch, jobs):
    monkeypatch.setenv("STOP_AFTER_JOBS", jobs)
    assert export(wanted) == WHOLE
    assert service.counts == (4, 2)
    assert all("2.51" in job.options for job in service.jobs_of("link"))


def test_jobs_that_missed_the_journal_are_found_on_the_service(service, wanted):
    export(wanted)
    journal = Journal(wanted.journal)
    first = next(iter(journal.record.jobs))
    journal.clear()
    journal.note(first, first)
    assert export(wanted) == WHOLE
    assert service.counts == (4, 2)


def test_an_export_is_whole_only_with_every_context(service, wanted, monkeypatch):
    several = wanted.model_copy(update={"context_length": (512, 4096)})
    assert "512,4096" in several.arguments(Path()) and several.journal != wanted.journal
    monkeypatch.setenv("STOP_AFTER_JOBS", "4")
    with pytest.raises(BuildError, match="4 of 8 compile jobs"):
        export(several)
    monkeypatch.setenv("STOP_AFTER_JOBS", "8")
    assert export(several).keys() == WHOLE.keys()
    assert service.counts == (12, 2)


def test_too_little_to_resume_is_said_and_exported_again(service, wanted, monkeypatch, capfd):
    monkeypatch.setenv("STOP_AFTER_JOBS", "3")
    with pytest.raises(BuildError, match=r"(?s)IndexError.*3 of 4 compile jobs.*too little"):
        export(wanted)
    monkeypatch.delenv("STOP_AFTER_JOBS")
    assert export(wanted) == WHOLE
    assert "too little to resume from; exporting again" in capfd.readouterr().err
    assert service.counts == (7, 2)


@pytest.mark.parametrize(("kind", "counts"), [("compile", (6, 2)), ("link", (4, 3))])
def test_a_failed_job_is_explained_and_alone_submitted_again(service, wanted, kind, counts):
    sound = failing(service, kind, "part2")
    with pytest.raises(BuildError) as caught:
        export(wanted)
    assert "Graph is too large to serialize" in str(caught.value)
    assert f"{service.url}/jobs/{id_of(service.jobs_of(kind)[-1])}" in str(caught.value)
    service.runners[kind] = sound
    assert export(wanted) == WHOLE
    assert service.counts == counts


def test_outages_rate_limits_and_cut_downloads_are_survived(service, wanted, monkeypatch):
    monkeypatch.setenv("STOP_AFTER_JOBS", "4")
    sound = service.runners["link"]
    faults = [Fault("POST .*/jobs/", 429, 9), Fault("GET .*/jobs/", 503, 9)]
    faults.append(Fault("GET /files/", "cut", 3))

    def link(job):  # from here on only our own code talks to the service
        service.faults = faults
        sound(job)

    service.runners["link"] = link
    assert export(wanted) == WHOLE
    assert [fault.times for fault in faults] == [0, 0, 0]
    assert service.counts == (4, 2)


def test_jobs_of_another_account_name_the_journal(service, wanted):
    Journal(wanted.journal).note("jgone", "jgone")
    with pytest.raises(BuildError, match=f"jgone.*delete {wanted.journal}"):
        export(wanted)


@pytest.mark.parametrize(
    ("command", "words"),
    [("true", "wrote no context binary"), ("./absent", "Cannot run ./absent")],
)
def test_an_exporter_that_does_nothing_is_named(service, wanted, command, words):
    with pytest.raises(BuildError, match=words):
        export(wanted.model_copy(update={"exporter": (command,)}))


def test_the_exporters_error_is_shown_without_its_stack(service, wanted):
    command = (sys.executable, "-c", f"import json; json.loads('{TOKEN}', **{{'{TOKEN}': 1}})")
    with pytest.raises(BuildError, match=r"exit status 1.\n  \| TypeError: .* '\*\*\*'\nIt had"):
        export(wanted.model_copy(update={"exporter": command}))


def test_finished_jobs_are_adopted(service, wanted):
    export(wanted)
    compiles, links = ([id_of(j) for j in service.jobs_of(kind)] for kind in ("compile", "link"))
    assert run("adopt", job_ids=links) == WHOLE
    assert run("adopt", job_ids=compiles + links) == WHOLE
    assert run("adopt", job_ids=compiles) == WHOLE
    assert service.counts == (4, 2)
    for key in links:
        del service.jobs[key]
    files.remove(Path("journals"))
    assert run("adopt", job_ids=compiles) == WHOLE
    assert service.counts == (4, 2)
    for key in [id_of(job) for job in service.jobs_of("link")] + compiles[2:]:
        del service.jobs[key]
    with pytest.raises(BuildError, match="no link job, and only 2 of 4 compile jobs"):
        run("adopt", job_ids=compiles[:2])
    with pytest.raises(BuildError, match="could not find the job jtypo"):
        run("adopt", job_ids=["jtypo"])
